"""The tensors of GGUF files. They need the `gguf` package, so they are imported only for such a file."""
