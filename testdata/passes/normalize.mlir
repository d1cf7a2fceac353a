// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-normalize='axes=x:4' | FileCheck %s
// RUN: tenzr-opt %s -split-input-file -tenzr-normalize='axes=x:4 existing=replace' | FileCheck %s --check-prefix=REPLACE

// REPLACE:     module @one_device
// REPLACE-NOT: sdy.sharding

// CHECK-LABEL: module @one_device
// CHECK-NEXT:    sdy.mesh @kept
// CHECK-NEXT:    func.func @main(%arg0: tensor<8xf32> {sdy.sharding = #sdy.sharding<@kept, [{"x"}]>})
// CHECK-NEXT:      return %arg0
module @one_device {
  sdy.mesh @single = <["a"=1]>
  sdy.mesh @kept = <["x"=4]>
  sdy.mesh @unused = <["y"=4]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@kept, [{"x"}]>}) -> tensor<8xf32> {
    %0 = sdy.sharding_constraint %x <@single, [{"a"}]> : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// expected-error @+1 {{already sharded on the mesh y=2, and the plan's mesh is x=4}}
func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<mesh<["y"=2]>, [{"y"}]>}) { return }
