// RUN: tenzr-opt %S/../inputs/gspmd.mlir -tenzr-import-gspmd='axes=data:2,model:4' | FileCheck %s
// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-import-gspmd | FileCheck %s --check-prefix=INFER

// CHECK:      @main(%arg0: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>},
// CHECK-SAME:   -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"model"}, {"data"}]>})
// CHECK:      sdy.sharding_constraint %0 <@mesh, [{?}, {"model"}]>
// CHECK-NEXT: stablehlo.tanh %1 {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"data"}, {"model"}]>]>}

// INFER:      sdy.mesh @mesh = <["axis_0"=2, "axis_1"=3, "axis_2"=2]>
// INFER-NEXT: #sdy.sharding<@mesh, [{"axis_1"}, {"axis_0", "axis_2"}]>
func.func @main(%x: tensor<6x8xf32> {mhlo.sharding = "{devices=[3,4]<=[2,3,2]T(1,0,2)}"}) { return }

// -----

// expected-error @+1 {{`manual` has no equivalent}}
func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{manual}"}) { return }
