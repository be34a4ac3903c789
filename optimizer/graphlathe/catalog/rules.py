"""The passes and rules that users can name. A class is a pass, and its members are its rules."""

import re
from enum import Enum


class RuleName(Enum):
    """`Algebra.BATCH_NORM` is `batch-norm` to users. Its value says what it does."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")

    @classmethod
    def step(cls) -> str:
        """The name of the pass."""
        return re.sub("(?<=.)(?=[A-Z])", "-", cls.__name__).lower()


class Simplify(RuleName):
    DEAD_CODE = "Drop values that nothing reads."
    CONSTANT_FOLDING = "Compute ahead of time what does not depend on the inputs."
    NO_OPS = "Drop operators that change nothing."
    MERGE_VIEWS = "Merge permutes, reshapes and slices that follow their own kind."
    COMMON_SUBEXPRESSIONS = "Compute equal expressions once."


class Fusion(RuleName):
    LAYER_NORM = "Turn spelled-out layer norm into the operator."
    RMS_NORM = "Turn spelled-out RMS norm into the operator."
    ACTIVATIONS = "Turn spelled-out GELU, SiLU and hard swish into the operators."
    ATTENTION = "Turn spelled-out attention into the operator, and drop empty masks."
    EXPAND_BMM = "Let matrix products broadcast, instead of expanding an operand."
    EXPAND_ELEMENTWISE = "Let elementwise operators broadcast, instead of expanding."
    GROUPED_ATTENTION = "Let attention share keys and values, instead of repeating them."
    LINEAR = "Turn products with a constant matrix into linear layers."
    VIEW_CHAINS = "Reduce a chain of reshapes and permutes to one permute."


class Algebra(RuleName):
    BATCH_NORM = "Fold batch norm into a convolution or linear, or into a scale and shift."
    FOLD_SCALES = "Fold per-channel scales and shifts into the layer before or after."
    FOLD_PADS = "Fold explicit zero padding into convolutions."
    DEAD_TAPS = "Drop the parts of a kernel that only ever read padding."
    MERGE_BRANCHES = "Turn summed parallel branches into one convolution."
    MERGE_LINEAR = "Merge consecutive linear maps where that is cheaper."
    CHEAPER_SIDE = "Move a 1x1 convolution or linear across resizing, pooling or a cat."
    EARLY_SLICES = "Slice before computing, so nothing is computed only to be dropped."
    EARLY_ACTIVATIONS = "Activate the layers before a cat, instead of its result."
    FEW_QUERIES = "Apply attention's key and value layers to the few queries instead."
    PERMUTE_WEIGHTS = "Absorb a reordering of features into the weights that read them."


class ChannelShuffle(RuleName):
    CHANNEL_SHUFFLE = "Fold channel shuffles into the neighbouring weights."


class Siblings(RuleName):
    MERGE_SIBLINGS = "Turn layers on one input into one wider layer (timed)."


class Convolutions(RuleName):
    RANK_FOUR = "Run 1D convolutions and group norms as 2D ones, which can be channels-last."
    CONV_SHUFFLE = "Space-to-depth for strided convolutions on few channels (timed)."
    SUBPIXEL_CONV = "Convolve at low resolution, then pixel shuffle (timed)."
    WINOGRAD = "Stride-1 convolutions with fewer multiplications (timed)."


class Openvino(RuleName):
    NORM_ROWS = "Layer norm and linear layers on rows, where OpenVINO is faster (timed)."
    PLAIN_ATTENTION = "Attention in the form that OpenVINO fuses whole (timed)."
    STAY_CHANNELS_LAST = "Keep an image made from rows in OpenVINO's layout (timed)."
    NORM_BY_CHANNEL = "Group norm from channel means, with no change of layout (timed)."
    PLANAR_RESIZE = "Enlarge an output after it has left the runtime's layout (timed)."


class Precision(RuleName):
    LOWER_PRECISION = "Compute layers in the precision that was asked for."
    QUANTIZE = "Compute layers in int8. If enabled, even where that is no faster."


class Cuda(RuleName):
    CHANNEL_PADDING = "Pad channels to the multiple that tensor cores load (timed)."
    CUDNN_FUSION = "Run a convolution, its residual and ReLU as one cuDNN kernel (timed)."


class Edge(RuleName):
    SPELL_OUT = "Write norms, PReLU, pools and pixel shuffles as converters need them."
    SPLIT_HEADS = "Project straight into attention heads, so that they need no transpose."
    READ_IN_PLACE = "Let a linear layer read heads or patches where they lie, as a convolution."


class Layout(RuleName):
    CHANNELS_LAST = "Choose each tensor's memory order by a minimum cut."


class Delegate(RuleName):
    DELEGABLE = "Write norms, selects, rolls and expands in operators that XNNPACK takes."


class Kernels(RuleName):
    CONV_KERNEL = "Pick a convolution's kernel, with its activation and residual (timed)."
    LINEAR_KERNEL = "Pick a linear layer's kernel and weight order, likewise (timed)."
    FUSED_RELU = "Only if enabled: fuse ReLU, ReLU6 and hard sigmoid, which then hide NaN."


class Memory(RuleName):
    IN_PLACE = "Write elementwise results over inputs that nothing else reads."
    DENSE_BLOCKS = "Grow a chain of concatenations in one buffer."


# These passes apply the rules of `Simplify` again.
SETTLE, TIDY = "settle", "tidy"
# Pass -> rule -> what it does.
RULES: dict[str, dict[str, str]] = {
    step.step(): {str(rule): rule.value for rule in step} for step in RuleName.__subclasses__()
} | {SETTLE: {}, TIDY: {}}
