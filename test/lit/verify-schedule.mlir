// RUN: placedc-opt --verify-schedule --split-input-file --verify-diagnostics %s

// Sends never block, so both workers may send first.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.exchange 0(%x) to [array<i64: 1>] from [] : (!t) -> ()
    %y = placed.exchange 1() to [] from [array<i64: 1>] : () -> !t
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    placed.exchange 1(%x) to [array<i64: 0>] from [] : (!t) -> ()
    %y = placed.exchange 0() to [] from [array<i64: 0>] : () -> !t
    return
  }
}

// -----

// Both receive first.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    // expected-error@below {{deadlock: cpu:0 waits for cpu:1, cpu:1 waits for cpu:0}}
    %y = placed.exchange 1() to [] from [array<i64: 1>] : () -> !t
    %z = placed.scan sum %y : !t -> !t
    placed.exchange 0(%x) to [array<i64: 1>] from [] : (!t) -> ()
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    %y = placed.exchange 0() to [] from [array<i64: 0>] : () -> !t
    placed.exchange 1(%x) to [array<i64: 0>] from [] : (!t) -> ()
    return
  }
}

// -----

// The sender wants its memory back before it sends what the receiver needs to be done with it.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.exchange 0(%x) to [array<i64: 1>] from [] : (!t) -> ()
    // expected-error@below {{deadlock: cpu:0 waits for cpu:1, cpu:1 waits for cpu:0}}
    placed.exchange 1(%x) to [array<i64: 1>] from [] {placed.reclaims = array<i64: 0>} : (!t) -> ()
    placed.exchange 2(%x) to [array<i64: 1>] from [] : (!t) -> ()
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    %a = placed.exchange 0() to [] from [array<i64: 0>] : () -> !t
    %b = placed.exchange 1() to [] from [array<i64: 0>] : () -> !t
    %c = placed.exchange 2() to [] from [array<i64: 0>] : () -> !t
    %d = placed.elementwise add %a, %c : !t, !t -> !t
    return
  }
}

// -----

// The piece has another shape at the other end.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    placed.exchange 0(%x) to [array<i64: 1>] from [] : (!t) -> ()
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    // expected-error@below {{cpu:1 does not receive what cpu:0 sends it}}
    %y = placed.exchange 0() to [] from [array<i64: 0>] : () -> tensor<5xf32>
    return
  }
}

// -----

// Nobody sends it.
!t = tensor<4xf32>
module attributes {placed.workers = ["cpu:0", "cpu:1"]} {
  func.func @main.0(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 0>} {
    return
  }
  func.func @main.1(%x: !t) attributes {placed.entry = "main", placed.workers = array<i64: 1>} {
    // expected-error@below {{cpu:1 does not receive what cpu:0 sends it}}
    %y = placed.exchange 0() to [] from [array<i64: 0>] : () -> !t
    return
  }
}
