from typing import TypeAlias

import numpy as np
import tensorflow as tf

# A tensor of the graph that is being built. ONNX's `GraphTensor` imitates it.
GraphArray: TypeAlias = tf.Tensor
# NumPy's when the values are known, which `CodedStrings` imitates.
Array: TypeAlias = np.ndarray | GraphArray
