"""Zoo models that no library builds from a name. Each function returns a model and its inputs."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opvary.capture.models import import_library

Example = tuple[Callable[..., Any], Any]


class Net(nn.ModuleDict):
    """Named layers, and the function that connects them."""

    def __init__(self, connect: Callable[..., Any], **layers: nn.Module) -> None:
        super().__init__(layers)
        self.connect = connect

    def forward(self, *inputs: Tensor) -> Any:
        return self.connect(self, *inputs)


def _mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(
        *[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())][:-1]
    )


def stable_diffusion_unet() -> Example:
    model = import_library("diffusers", "hf").UNet2DConditionModel(cross_attention_dim=768)
    return model, (torch.randn(1, 4, 64, 64), torch.tensor([500]), torch.randn(1, 77, 768))


def stable_diffusion_vae() -> Example:
    model = import_library("diffusers", "hf").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return model, {"sample": torch.randn(1, 3, 256, 256), "sample_posterior": True}


def ddpm_unet() -> Example:
    model = import_library("diffusers", "hf").UNet2DModel(block_out_channels=(128, 256, 256, 256))
    return model, {"sample": torch.randn(1, 3, 32, 32), "timestep": torch.tensor([500]), "return_dict": False}


def dit() -> Example:
    model = import_library("diffusers", "hf").DiTTransformer2DModel(out_channels=8)
    return model, (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.tensor([207]))


def flux() -> Example:
    return import_library("diffusers", "hf").FluxTransformer2DModel(), {
        "hidden_states": torch.randn(1, 256, 64),
        "encoder_hidden_states": torch.randn(1, 64, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.zeros(256, 3),
        "txt_ids": torch.zeros(64, 3),
    }


def vocoder() -> Example:
    transformers = import_library("transformers", "hf")
    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), torch.randn(1, 50, 80)


def unet() -> Example:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(outputs, affine=True),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="replicate"),
            nn.GroupNorm(8, outputs),
            nn.Mish(),
        )

    def connect(net: Any, image: Tensor) -> Tensor:
        fine = net.fine(image)
        middle = net.middle(functional.max_pool2d(fine, 2))
        coarse = net.coarse(functional.avg_pool2d(middle, 2))
        middle = net.middle_up(torch.cat([net.grow(coarse), middle], 1))
        grown = functional.interpolate(middle, scale_factor=2, mode="bilinear")
        return net.head(net.fine_up(torch.cat([grown, fine], 1))).sigmoid()

    down = {"fine": block(1, 32), "middle": block(32, 64), "coarse": block(64, 128)}
    up = {"grow": nn.ConvTranspose2d(128, 64, 2, 2), "middle_up": block(128, 64), "fine_up": block(96, 32)}
    return Net(connect, **down, **up, head=nn.Conv2d(32, 2, 1)), torch.randn(1, 1, 96, 96)


def speech_lstm() -> Example:
    def connect(net: Any, features: Tensor) -> Tensor:
        frames = functional.glu(net.front(functional.pad(features, (2, 2), mode="reflect")), 1)
        frames = functional.max_pool1d(functional.hardtanh(frames, 0, 20), 2).permute(2, 0, 1)
        return net.letters(net.gru(net.lstm(frames)[0])[0]).log_softmax(-1).argmax(-1)

    recurrent = {"lstm": nn.LSTM(128, 256, bidirectional=True), "gru": nn.GRU(512, 256)}
    net = Net(connect, front=nn.Conv1d(80, 256, 5, 2), **recurrent, letters=nn.Linear(256, 29))
    return net, torch.randn(1, 80, 64)


def recommender() -> Example:
    def connect(net: Any, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        features = [net.bottom(dense.abs().log1p()), *(table(ids, offsets) for table in net.tables)]
        stacked = torch.stack(features, 1)
        rows, columns = torch.tril_indices(4, 4, -1)
        return net.top(torch.cat([features[0], (stacked @ stacked.mT)[:, rows, columns]], 1)).sigmoid()

    sizes = {"sum": 1000, "mean": 20000, "max": 500}
    tables = nn.ModuleList(nn.EmbeddingBag(rows, 64, mode=mode) for mode, rows in sizes.items())
    net = Net(connect, bottom=_mlp(13, 512, 256, 64), tables=tables, top=_mlp(70, 512, 256, 1))
    return net, (torch.randn(16, 13), torch.arange(64) * 7, torch.arange(16) * 4)


def graph_attention() -> Example:
    def connect(net: Any, nodes: Tensor, source: Tensor, target: Tensor) -> Tensor:
        for project, attend in zip(net.project, net.attend, strict=True):
            nodes = project(functional.normalize(nodes))
            sent = nodes.index_select(0, source)
            score = functional.leaky_relu(attend(torch.cat([sent, nodes[target]], 1)), 0.2).squeeze(1)
            top = score.new_zeros(len(nodes)).scatter_reduce(0, target, score, "amax", include_self=False)
            weight = (score - top.gather(0, target)).exp()
            weight = weight / torch.zeros_like(top).scatter_add(0, target, weight).clamp_min(1e-9)[target]
            nodes = functional.elu(torch.zeros_like(nodes).index_add(0, target, sent * weight[:, None]))
        return nodes.log_softmax(1)

    widths = ((1433, 64), (64, 32), (32, 7))
    project = nn.ModuleList(nn.Linear(*pair) for pair in widths)
    attend = nn.ModuleList(nn.Linear(2 * width, 1) for _, width in widths)
    edges = torch.arange(2000)
    return Net(connect, project=project, attend=attend), (torch.randn(500, 1433), edges % 500, edges // 4)


def token_sampling() -> Example:
    transformers = import_library("transformers", "hf")
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(50),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.05),
            transformers.TypicalLogitsWarper(0.9),
        ]
    )

    def sample() -> None:
        for batch, vocabulary in ((1, 32000), (4, 50257), (2, 1024)):
            scores = steps(torch.arange(batch * 16).view(batch, 16), torch.randn(batch, vocabulary))
            torch.isin(torch.multinomial(scores.softmax(-1), 1), torch.tensor([2, 7])).logical_not().any()

    return sample, ()


def gan() -> Example:
    def connect(net: Any, noise: Tensor, real: Tensor) -> Tensor:
        fake = net.generator(noise)
        on_fake, on_real = net.critic(fake), net.critic(real)
        fooled = functional.binary_cross_entropy_with_logits(on_fake, torch.ones_like(on_fake))
        return fooled + functional.softplus(-on_real).mean() + functional.l1_loss(fake, real)

    generator = nn.Sequential(
        *(nn.ConvTranspose2d(100, 128, 4), nn.BatchNorm2d(128), nn.ReLU()),
        *(nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Upsample(scale_factor=2)),
        *(nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(1152, 1)),
    )
    return Net(connect, generator=generator, critic=critic), (
        torch.randn(4, 100, 1, 1),
        torch.randn(4, 3, 32, 32),
    )


def variational_autoencoder() -> Example:
    def connect(net: Any, pixels: Tensor) -> Tensor:
        mean, log_variance = net.encoder(pixels).chunk(2, 1)
        reconstruction = net.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
        divergence = (mean.square() + log_variance.expm1() - log_variance).sum() / 2
        return functional.binary_cross_entropy(reconstruction, pixels, reduction="sum") + divergence

    encoder, decoder = _mlp(784, 400, 128, 40, activation=nn.ELU), _mlp(20, 128, 400, 784, activation=nn.SELU)
    return Net(connect, encoder=encoder, decoder=decoder), torch.rand(32, 784)


def policy_gradient() -> Example:
    def connect(net: Any, states: Tensor, actions: Tensor, returns: Tensor, old_log_probs: Tensor) -> Tensor:
        policy = torch.distributions.Categorical(logits=net.actor(states), validate_args=False)
        value = net.critic(states).squeeze(1)
        advantage = returns - value.detach()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return functional.smooth_l1_loss(value, returns) - clipped.mean() - 0.01 * policy.entropy().mean()

    net = Net(
        connect, actor=_mlp(8, 64, 64, 4, activation=nn.Tanh), critic=_mlp(8, 64, 1, activation=nn.Tanh)
    )
    return net, (torch.randn(64, 8), torch.arange(64) % 4, torch.randn(64), torch.randn(64))
