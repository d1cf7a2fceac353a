// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-declare-mesh='axes=data:2,model:4' | FileCheck %s
// RUN: echo "" | tenzr-opt -tenzr-declare-mesh='axes=a:2 device-ids=5,4' -tenzr-declare-mesh='axes=b:2 symbol=second' | FileCheck %s --check-prefix=TWO
// RUN: not tenzr-opt %s -tenzr-declare-mesh='axes=data:0' 2>&1 | FileCheck %s --check-prefix=ZERO

// TWO:      tenzr.device_ids = array<i64: 5, 4>
// TWO-NEXT: sdy.mesh @second = <["b"=2]>
// TWO-NEXT: sdy.mesh @mesh = <["a"=2], device_ids=[1, 0]>
// ZERO: error: tenzr-declare-mesh: axes: The size of axis "data" must be an integer, 1 or more

// CHECK-LABEL: module @fresh attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32}
// CHECK-NEXT:    sdy.mesh @mesh = <["data"=2, "model"=4]>
module @fresh {
  func.func @main() { return }
}

// -----

// CHECK-LABEL: module @reused
// CHECK-NEXT:    sdy.mesh @own = <["data"=2, "model"=4]>
// CHECK-NEXT:  }
module @reused {
  sdy.mesh @own = <["data"=2, "model"=4]>
}

// -----

// expected-error @+1 {{already sharded on another mesh, x=8}}
module {
  sdy.mesh @mesh = <["x"=8]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) { return }
}
