module @jit_net {
  func.func public @main(%w: tensor<8x8xf32> loc("params['w']"), %x: tensor<4x8xf32> loc("x"))
      -> (tensor<4x8xf32> {jax.result_info = "result"}) {
    %0 = call @layer(%x, %w) : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32> loc("jit(net)/first/jit(layer)")
    %1 = call @layer(%0, %w) : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32> loc("jit(net)/second/jit(layer)")
    return %1 : tensor<4x8xf32>
  }
  func.func private @layer(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>) -> tensor<4x8xf32> {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32> loc("dense/dot_general")
    return %0 : tensor<4x8xf32>
  }
}
