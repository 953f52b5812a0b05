"""Run by `test_meshes.py`: compares meshes over eight CPU devices with one device, and prints how
far each result lies from that device's, as JSON."""

import json
import sys

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 8)

from helpers import collate, small_config, tokens  # noqa: E402

from diffcanvas import model  # noqa: E402
from diffcanvas.common.trees import flatten, nest  # noqa: E402
from diffcanvas.model import lora, sharding  # noqa: E402
from diffcanvas.model.engine.driver import Driver  # noqa: E402
from diffcanvas.model.engine.requests import Request  # noqa: E402
from diffcanvas.model.engine.slots import Decoder  # noqa: E402
from diffcanvas.model.ops.projection import size_in_bytes  # noqa: E402
from diffcanvas.model.ops.softmax import summarize  # noqa: E402
from diffcanvas.model.placement import place  # noqa: E402
from diffcanvas.model.planning.costs import collective_bytes  # noqa: E402
from diffcanvas.model.sampling_weights import quantize  # noqa: E402

# As in the 26B model, eight devices can share out the local layers' key heads and not the global.
# The vocabulary is no whole number of the readout's pieces, on one device or on eight.
CONFIG = small_config(
    num_embed=2560,
    num_heads=8,
    num_kv_heads=8,
    num_global_kv_heads=2,
    k_eq_v_global=True,
    num_experts=8,
    expert_dim=128,
    top_k_experts=2,
)
BACKBONE, KEY = model.Gemma(config=CONFIG, remat=True), jax.random.key(0)
PROMPT, CANVAS, COUNT = tokens(0, 8, 12), tokens(1, 8, 32), np.arange(5, 13, dtype=np.int32)
BATCH = collate(
    PROMPT.tolist(), [row[:n] for row, n in zip(CANVAS.tolist(), COUNT - 5, strict=True)], 12
)
DECODER = Decoder(
    backbone=BACKBONE,
    noise=model.UniformNoise(),
    sampler=model.EntropyBound(steps=2),
    canvas_size=4,
    num_canvases=2,
)


def weights(form):
    rng = np.random.default_rng(0)

    def random(init):
        shapes = jax.eval_shape(init, KEY)
        return jax.tree.map(
            lambda x: np.float32((x.ndim == 1) + rng.normal(size=x.shape) / 4), shapes
        )

    params = random(BACKBONE.init)
    for layer in ("layer_0", "layer_1"):  # One device's experts get far more than their share.
        params[layer]["mlp"]["router_logits"]["w"][:, 1:] /= 100
    if "lora" in form:
        params = lora.attach(
            params, random(lambda key: model.LoRA(targets=tuple(lora.TARGETS)).init(BACKBONE, key))
        )
    if "int8" in form:
        params = jax.device_get(
            jax.jit(quantize, static_argnums=(1, 2))(params, BACKBONE.input_axes, "int8")
        )
    return params


def one_pass(params):
    cache = BACKBONE.encode(params, PROMPT, COUNT)[1]
    hidden = BACKBONE.denoise(params, CANVAS, cache, BACKBONE.start(8, 32) + 1).hidden
    readout, keys = BACKBONE.readout(params), jax.random.split(KEY, 8)
    belief = summarize(
        readout, hidden, jax.numpy.linspace(0.5, 1, 8), keys, 2, jax.numpy.arange(8) != 3
    )
    return {"logits": readout.logits(hidden)} | jax.tree.map(lambda x: x[:3], belief)._asdict()


def loss_and_gradients(params):
    def loss(params):
        return sum(model.Denoising(num_canvases=2)(BACKBONE, params, BATCH, KEY, ())[0].values())

    value, grads = jax.value_and_grad(loss)(params)
    return {"loss": value} | flatten(grads)


def as_in_training(params, mesh):
    def placed(path, w):
        if not isinstance(w, np.ndarray):
            return w
        by_mesh = mesh.in_training(BACKBONE.logical_axes(path, w.ndim), w.shape)
        fsdp = jax.NamedSharding(sharding.device_mesh(), jax.P(None, sharding.AXIS))
        return jax.device_put(
            w, by_mesh or (fsdp if path.endswith("embedding") else sharding.replicated())
        )

    return nest({path: placed(path, w) for path, w in flatten(params).items()})


def distances(ours, expected):
    return {
        name: float(np.linalg.norm(np.float32(ours[name]) - x) / (np.linalg.norm(x) + 1e-3))
        for name, x in jax.device_get(expected).items()
    }


def answers(driver):
    return [done.tokens for done in driver.generate(list(map(Request, PROMPT[:3])))]


def compare(case, plain):
    """`plain` keeps one device's results from case to case."""
    mesh, form = model.Mesh(**case["mesh"]), case.get("form", "plain")
    params = weights(form)
    split = as_in_training(params, mesh)
    driver = Driver.ready(DECODER, split, slots=mesh.data * 2, buckets=[12], mesh=mesh)
    placed = place(split, driver.engine.weights)
    if form not in plain:
        plain[form] = (
            jax.jit(one_pass)(params),
            answers(Driver.ready(DECODER, params, slots=1, buckets=[12])),
        )
    with mesh.in_sampling().tracing():
        errors = distances(jax.jit(one_pass)(placed), plain[form][0])
    if case.get("train"):
        if "gradients" not in plain:
            plain["gradients"] = jax.jit(loss_and_gradients)(params)
        with sharding.for_training().tracing():
            errors |= distances(jax.jit(loss_and_gradients)(split), plain["gradients"])
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(placed))
    return {
        "errors": errors,
        "same_answers": answers(driver) == plain[form][1],
        "share_held": held / size_in_bytes(params),
        "share_moved": collective_bytes(
            driver.engine._executors("run", mesh.data * 2).program.compiled.as_text()
        )
        / size_in_bytes(params),
    }


if __name__ == "__main__":
    plain = {}
    print(json.dumps([compare(case, plain) for case in json.loads(sys.argv[1])]))
