"""What only one kind of device needs: its passes, its kernels and their way to machine code."""
