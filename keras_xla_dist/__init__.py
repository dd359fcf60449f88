"""Train Keras models with XLA under `tf.distribute`, with the results of one device."""

from keras_xla_dist.errors import FallbackWarning, NotCompilableError, WorkerError
from keras_xla_dist.model import DistributedXLAModel, accelerate
from keras_xla_dist.options import Options
