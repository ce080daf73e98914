// RUN: placedc-opt --verify-schedule --split-input-file --verify-diagnostics %s

// Sends never block, so both workers may send first.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0, 1>} {
    placed.send 0(%x) to [array<i64: 1, 0>] : !t
    %y = placed.receive 0 from [array<i64: 1, 0>] at [0] : !t
    placed.await receive 0
    placed.release 0
    placed.await send 0
    return
  }
}

// -----

// Both wait before they send.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    %y = placed.receive 1 from [array<i64: 1>] at [0] : !t
    // expected-error@below {{deadlock: cpu:0 waits for cpu:1, cpu:1 waits for cpu:0}}
    placed.await receive 1
    placed.release 1
    placed.send 0(%x) to [array<i64: 1>] : !t
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    %y = placed.receive 0 from [array<i64: 0>] at [0] : !t
    placed.await receive 0
    placed.release 0
    placed.send 1(%x) to [array<i64: 0>] : !t
    return
  }
}

// -----

// The sender wants its memory back before it sends what the receiver needs to be done with it.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.send 0(%x) to [array<i64: 1>] : !t
    // expected-error@below {{deadlock: cpu:0 waits for cpu:1, cpu:1 waits for cpu:0}}
    placed.await send 0
    placed.send 1(%x) to [array<i64: 1>] : !t
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    %a = placed.receive 0 from [array<i64: 0>] at [0] : !t
    %b = placed.receive 1 from [array<i64: 0>] at [64] : !t
    placed.await receive 0
    placed.await receive 1
    placed.release 0
    placed.release 1
    return
  }
}

// -----

// The commands that run at load are proved too.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0() attributes {placed.entry = "main", placed.workers = array<i64: 0, 1>, placed.init = @init} {
    return
  }
  func.func @init(%x: !t) attributes {placed.workers = array<i64: 0, 1>} {
    %y = placed.receive 0 from [array<i64: 1, 0>] at [0] : !t
    // expected-error@below {{deadlock: cpu:0 waits for cpu:0}}
    placed.await receive 0
    placed.release 0
    placed.send 0(%x) to [array<i64: 1, 0>] : !t
    return
  }
}

// -----

// The piece has another shape at the other end.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.send 0(%x) to [array<i64: 1>] : !t
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    // expected-error@below {{cpu:1 does not receive what cpu:0 sends it}}
    %y = placed.receive 0 from [array<i64: 0>] at [0] : tensor<5xf32>
    placed.await receive 0
    placed.release 0
    return
  }
}

// -----

// Nobody receives it.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    // expected-error@below {{cpu:1 does not receive what cpu:0 sends it}}
    placed.send 0(%x) to [array<i64: 1>] : !t
    return
  }
}

// -----

!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.send 1(%x) to [array<i64: 1>] : !t
    // expected-error@below {{`send 0` is out of order}}
    placed.send 0(%x) to [array<i64: 1>] : !t
    return
  }
}

// -----

!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.1() attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    // expected-error@below {{a piece of exchange 0 is read before await or after release}}
    %y = placed.receive 0 from [array<i64: 0>] at [0] : !t
    %z = placed.scan sum %y : !t -> !t
    placed.await receive 0
    placed.release 0
    return
  }
}
