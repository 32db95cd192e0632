"""PyTorch at its fastest on a GPU: compiled, channels-last and replayed as a CUDA graph."""

import torch
import torch._dynamo
import torch._inductor.config
from torch.nn import functional

from benchmarks.torch_models import PlainBlock, build_torch_network
from densenet_cli.reference.inputs import normalize_images
from densenet_cli.reference.optimizer import MOMENTUM

WARM_UP_COUNT = 3


def configure_torch():
    # One process compiles the same `forward` for many blocks.
    torch._dynamo.config.recompile_limit = 64
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


class CapturedCall:
    """Replays `function`. `first_result` is its first result, on the host."""

    def __init__(self, function):
        # The graph reads the function's tensors, so they must stay allocated.
        self._function = function
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.first_result = function().float().cpu().numpy()
            for _ in range(WARM_UP_COUNT):
                function()
        torch.cuda.synchronize()
        # The workspaces of cuDNN's algorithm search are not part of a step's memory.
        torch.cuda.reset_peak_memory_stats()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            function()

    def __call__(self):
        self._graph.replay()


def upload_normalized_images(data):
    return torch.from_numpy(normalize_images(data.images, data.normalization)).cuda()


def capture_training_step(network, data, learning_rate, weight_decay):
    """Return a step in bfloat16 mixed precision, whose result is the loss."""
    module = build_torch_network(network).cuda()
    images = upload_normalized_images(data)
    labels = torch.from_numpy(data.labels).cuda()
    optimizer = torch.optim.SGD(
        module.parameters(),
        learning_rate,
        MOMENTUM,
        weight_decay=weight_decay,
        nesterov=True,
        fused=True,
    )

    @torch.compile(fullgraph=True, dynamic=False)
    def compute_loss(images, labels):
        with torch.autocast("cuda", torch.bfloat16):
            return functional.cross_entropy(module(images), labels)

    def run_step():
        optimizer.zero_grad()
        loss = compute_loss(images, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return CapturedCall(run_step)


def capture_inference(module, x):
    """Return `module(x)` with frozen weights, which lets the compiler fold BN into convolutions."""
    compiled = torch.compile(module.eval(), fullgraph=True, dynamic=False)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        return CapturedCall(lambda: compiled(x))


def capture_network(network, data):
    module = build_torch_network(network).to("cuda", torch.bfloat16)
    return capture_inference(module, upload_normalized_images(data).bfloat16())


def capture_block(kernels, x, memory_format):
    return capture_inference(PlainBlock(kernels, memory_format).cuda(), x)
