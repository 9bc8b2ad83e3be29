version: 1
name: sample
inputs:
- uid: '%0'
  name: x
  expr:
    type:
      shape: [N, 3]
      dtype: float32
    const: true
nodes:
- uid: '%1'
  name: weights
  expr:
    type:
      shape: [3, 2]
      dtype: float32
    data: AAAAAAAAgD8AAABAAABAQAAAgEAAAKBA
- uid: '%2'
  name: product
  expr:
    op:
      name: matmul
      attrs: {}
    args: ['%0', '%1']
- uid: '%3'
  expr:
    op:
      name: mul
      attrs:
        scalars: {1: 0.5}
    args: ['%2']
- uid: '%4'
  expr:
    op:
      name: relu
      attrs: {threshold: 1}
    args: ['%3']
- uid: '%5'
  name: padded
  expr:
    op:
      name: pad
      attrs:
        padding:
          1: [1, 0]
        constant_value: -.inf
    args: ['%4']
- uid: '%6'
  name: running
  expr:
    op:
      name: compute
      attrs:
        shape: [N, 2]
        extents: [2]
        axes: [i, j, k]
        steps:
        - [less_equal, null, 2, 1]
        - [element, 0, 0, 2]
        - [number, 0]
        - [where, null, 3, 4, 5]
        - [sum, null, 6, 2]
        result: 7
    args: ['%4']
outputs:
- {uid: '%5'}
- {uid: '%6'}
