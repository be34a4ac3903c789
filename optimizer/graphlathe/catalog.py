"""The passes and rules that users can name. Plain data, so that the API needs no torch."""

# Pass -> rule -> what it does.
RULES: dict[str, dict[str, str]] = {
    "simplify": {
        "dead-code": "Drop values that nothing reads.",
        "constant-folding": "Compute ahead of time what does not depend on the inputs.",
        "no-ops": "Drop operators that change nothing.",
        "merge-views": "Merge permutes, reshapes and slices that follow their own kind.",
        "common-subexpressions": "Compute equal expressions once.",
    },
    "fusion": {
        "layer-norm": "Turn spelled-out layer norm into the operator.",
        "rms-norm": "Turn spelled-out RMS norm into the operator.",
        "activations": "Turn spelled-out GELU, SiLU and hard swish into the operators.",
        "attention": "Turn spelled-out attention into the operator, and drop empty masks.",
        "expand-bmm": "Let matrix products broadcast, instead of expanding an operand.",
        "expand-elementwise": "Let elementwise operators broadcast, instead of expanding.",
        "grouped-attention": "Let attention share keys and values, instead of repeating them.",
        "linear": "Turn products with a constant matrix into linear layers.",
        "view-chains": "Reduce a chain of reshapes and permutes to one permute.",
    },
    "algebra": {
        "batch-norm": "Fold batch norm into a convolution or linear, or into a scale and shift.",
        "fold-scales": "Fold per-channel scales and shifts into the layer before or after.",
        "fold-pads": "Fold explicit zero padding into convolutions.",
        "dead-taps": "Drop the parts of a kernel that only ever read padding.",
        "merge-branches": "Turn summed parallel branches into one convolution.",
        "merge-linear": "Merge consecutive linear maps where that is cheaper.",
        "cheaper-side": "Move a 1x1 convolution or linear across resizing, pooling or a cat.",
        "early-slices": "Slice before computing, so nothing is computed only to be dropped.",
        "few-queries": "Apply attention's key and value layers to the few queries instead.",
        "permute-weights": "Absorb a reordering of features into the weights that read them.",
    },
    "channel-shuffle": {
        "channel-shuffle": "Fold channel shuffles into the neighbouring weights.",
    },
    "siblings": {
        "merge-siblings": "Turn layers on one input into one wider layer (timed).",
    },
    "convolutions": {
        "rank-four": "Run 1D convolutions and group norms as 2D ones, which can be channels-last.",
        "conv-shuffle": "Space-to-depth for strided convolutions on few channels (timed).",
        "subpixel-conv": "Convolve at low resolution, then pixel shuffle (timed).",
        "winograd": "Stride-1 convolutions with fewer multiplications (timed).",
    },
    "onnx": {
        "norm-rows": "Layer norm and linear layers on rows, where OpenVINO is faster (timed).",
        "plain-attention": "Attention in the form that OpenVINO fuses whole (timed).",
        "stay-channels-last": "Keep an image made from rows in OpenVINO's layout (timed).",
        "norm-by-channel": "Group norm from channel means, with no change of layout (timed).",
        "planar-resize": "Enlarge an output after it has left the runtime's layout (timed).",
    },
    "precision": {"lower-precision": "Compute layers in the precision that was asked for."},
    "cuda": {
        "channel-padding": "Pad channels to the multiple that tensor cores load (timed).",
        "cudnn-fusion": "Run a convolution, its residual and ReLU as one cuDNN kernel (timed).",
    },
    "edge": {
        "spell-out": "Write norms, PReLU, global pooling and pixel shuffle for any layout.",
        "split-heads": "Project straight into attention heads, so that they need no transpose.",
    },
    "layout": {"channels-last": "Choose each tensor's memory order by a minimum cut."},
    "settle": {},
    "tidy": {},
    "kernels": {
        "conv-kernel": "Pick a convolution's kernel, with its activation and residual (timed).",
        "linear-kernel": "Pick a linear layer's kernel and weight order, likewise (timed).",
        "fused-relu": "Only if enabled: fuse ReLU, ReLU6 and hard sigmoid, which then hide NaN.",
    },
    "memory": {
        "in-place": "Write elementwise results over inputs that nothing else reads.",
        "dense-blocks": "Grow a chain of concatenations in one buffer.",
    },
}

NAMES = sorted({*RULES, *(rule for rules in RULES.values() for rule in rules)})
