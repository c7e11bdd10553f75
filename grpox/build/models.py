"""Opens whatever `--model` names: the embedded model, a Transformers checkpoint or a run."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from grpox.build import families
from grpox.config.schema import ModelConfig
from grpox.core.errors import require
from grpox.models import checkpoint_io, int8, lora, saving, sharding, tiny
from grpox.models.decoder import Decoder, Weights
from grpox.models.source import ModelSource, find_model
from grpox.models.weight_table import base_name, is_matrix, is_step
from grpox.runs.checkpoints import Checkpoints, saved_steps
from grpox.runs.run_folder import RunFolder
from grpox.runtime import hosts

Mesh = jax.sharding.Mesh


def _all_weights(name: str) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Model:
    """A model whose weights have not been read yet.

    Attributes:
        source: its description and tokenizer, as a `ModelSource`; None for a flow.
        load: reads its weights onto a mesh. A second argument, a test of names, selects some.
            The weights of a run include its adapter, if it has one.
        identity: gives its name, revision and hash for a record. Every process must call it.
        is_checkpoint: it is a Transformers checkpoint, so a run need not store frozen weights.
        lora_scale: the scale of the adapter among its weights.
        run: if it comes from a run, that run's record.
        notes: if it comes from a run, reads the JSON that was saved with its checkpoint.
        needs_reopening: downloads the weights if they could contradict `source`, and says whether
            they do. A hub model's config may tie a head that its weights hold separately.
    """

    source: Any
    load: Callable[..., Weights]
    identity: Callable[[], dict[str, Any]]
    is_checkpoint: bool = False
    lora_scale: float = 1.0
    run: dict[str, Any] | None = None
    notes: Callable[[], dict[str, Any]] = dict
    needs_reopening: Callable[[], bool] = lambda: False

    @property
    def name(self) -> str:
        return self.source.name if self.source else self.identity()["name"]

    def describe_in(self, out: Path, chat_template: str | None, has_adapter: bool) -> None:
        """Writes all that a run needs of the model, beside its checkpoints and any named base."""
        self.source.save_description(out, chat_template)
        if not (self.is_checkpoint and has_adapter):
            saving.save_tower(self.source, out)

    def load_merged(self, mesh: Mesh) -> Weights:
        """Reads its weights, with any adapter merged into them."""
        weights = lora.merge(self.load(mesh), self.lora_scale)
        return jax.device_put(weights, sharding.of_tree(mesh, weights))

    def load_narrowed(
        self, mesh: Mesh, names: Iterable[str], narrowed: Callable[[Weights], Weights]
    ) -> Weights:
        """`load_merged`, one weight at a time, so that only one is ever held in float32."""
        weights: Weights = {}
        for name in names:
            weights |= jax.block_until_ready(narrowed(self._load_one_merged(mesh, name)))
        return weights

    def _load_one_merged(self, mesh: Mesh, name: str) -> Weights:
        weights = lora.merge(self.load(mesh, lambda key: base_name(key) == name), self.lora_scale)
        return jax.device_put(weights, sharding.of_tree(mesh, weights))


def open_model(config: ModelConfig, seed: int = 0) -> Model:
    """The model that a config names."""
    model = _open_named(config, seed)
    if config.image_splitting is None or not model.source.arch.vision:
        return model
    source = dataclasses.replace(model.source, image_splitting=config.image_splitting)
    return dataclasses.replace(model, source=source)


def _open_named(config: ModelConfig, seed: int) -> Model:
    if config.name == tiny.NAME:
        source = tiny.tiny_model(config.width, config.layers, config.image_size)
        load = functools.partial(_load_random, Decoder(source.arch), seed)
        return Model(source, load, lambda: {"name": tiny.NAME, "revision": None, "sha256": None})
    if run := find_run(config.name):
        family = config.family or run[0].read_record()["model"].get("family")
        return _with_family(_open_run(*run, family), family)
    source = find_model(config.name, config.revision, families.families_with(config.family))
    return _with_family(_open_checkpoint(source), config.family)


def _with_family(model: Model, family: str | None) -> Model:
    """Adds a user's family to the model's identity, so that whoever opens the run finds it."""
    if family is None:
        return model
    entry = {"family": families.absolute(family)}
    return dataclasses.replace(model, identity=lambda: model.identity() | entry)


def _open_checkpoint(source: ModelSource) -> Model:
    """A Transformers checkpoint. A hub model's weights are not downloaded until they are needed."""
    is_downloaded = source.revision is None or source.has_weight_files()
    own_head = is_downloaded and checkpoint_io.has_own_head(source)
    if own_head:
        source = checkpoint_io.with_tied(source, False)
    if source.revision is None:
        checkpoint_io.check_weights(source)

    @functools.cache
    def needs_reopening() -> bool:
        return not is_downloaded and checkpoint_io.has_own_head(source)

    def confirm_head() -> None:
        require(
            not needs_reopening(),
            f"The weights of {source.name}, now downloaded, have an output head of their own, "
            "although its config.json ties the head to the embedding. Run the same command "
            "again, and that head will be used.",
        )

    def load(mesh: Mesh, wanted: Callable[[str], bool] = _all_weights) -> Weights:
        confirm_head()
        return checkpoint_io.load_weights(source, mesh, wanted)

    def identity() -> dict[str, Any]:
        confirm_head()
        entry = {"name": source.name, "revision": source.revision, "sha256": _fingerprint(source)}
        return (entry | {"own_head": True}) if own_head else entry

    return Model(source, load, identity, is_checkpoint=True, needs_reopening=needs_reopening)


def _fingerprint(source: ModelSource) -> str:
    """Each process reads its own folder, but only the first reads a commit from the hub."""
    if source.revision is None:
        return source.fingerprint()
    source.weight_files()  # All download at the same time.
    return hosts.on_leader(source.fingerprint)()


def find_run(name: str) -> tuple[RunFolder, str] | None:
    """The folder and the step, `best` or `last`, if `name` is `RUN[:STEP]`."""
    before_colon, _, after_colon = name.rpartition(":")
    for path, step in ((name, "last"), (before_colon, after_colon)):
        if path and (folder := RunFolder(path)).exists():
            return folder, step
    return None


def _load_random(
    decoder: Decoder, seed: int, mesh: Mesh, wanted: Callable[[str], bool] = _all_weights
) -> Weights:
    return {name: x for name, x in _random_weights(decoder, seed, mesh).items() if wanted(name)}


@functools.partial(jax.jit, static_argnums=(0, 2))
def _random_weights(decoder: Decoder, seed: int, mesh: Mesh) -> Weights:
    weights = decoder.init(jax.random.key(seed))
    return sharding.constrain(weights, sharding.of_tree(mesh, weights))


def _open_run(folder: RunFolder, label: str, family: str | None) -> Model:
    """The language model of a run at the checkpoint `label`: a step, `best` or `last`."""
    record = folder.read_record()
    require(
        not record["config"].get("scorer", {}).get("kind"),
        f"{folder.location} is a scorer's folder, not a language model's. Once its fit has ended, "
        "give it as --reward, or as the --model of `grpox eval`, without a step.",
    )
    require(
        not record["config"]["model"].get("flow"),
        f"{folder.location} is a flow's run. Name that flow too, with --flow.",
    )
    model = run_weights(folder, label, family)
    base = functools.cache(functools.partial(_base, folder, record["model"], family))
    source = find_model(str(folder.path / "model"), families=families.families_with(family))
    source = dataclasses.replace(source, base=base)
    if record["model"].get("own_head") and source.arch.tied:
        # grpox 0.1.0 began this run without the head. Steps that it saved whole stay as they were.
        saved_names = {name for tree in model.notes()["shapes"].values() for name in tree}
        is_tied = "embed" in saved_names and "head" not in saved_names
        source = checkpoint_io.with_tied(source, is_tied)
    return dataclasses.replace(model, source=source)


def run_weights(folder: RunFolder, label: str, family: str | None = None) -> Model:
    """A run's weights at the checkpoint `label`, as a model without a source."""
    record = folder.read_record()
    path, step = _find_checkpoint(folder, label)
    identity = {"name": folder.location, "revision": str(step), "sha256": _run_hash(record, step)}
    base = functools.cache(functools.partial(_base, folder, record["model"], family))
    is_quantized = bool(record["config"]["model"].get("quantize"))
    return Model(
        source=None,
        load=functools.partial(_load_run, path, step, base, is_quantized),
        identity=identity.copy,
        lora_scale=record["lora_scale"],
        run=record,
        notes=functools.partial(_read_notes, path, step),
    )


def _find_checkpoint(folder: RunFolder, label: str) -> tuple[Path, int]:
    """The folder of checkpoints that holds a step, `best` or `last`, and the step's number."""
    places = {}
    for subfolder, alias in (("checkpoints", "last"), ("best", "best")):
        path = folder.store / subfolder
        for step in saved_steps(path):  # They ascend, so the alias ends up with the latest.
            places[str(step)] = places[alias] = path, step
    require(
        label in places,
        f"{folder.location} has no checkpoint {label!r}. It has: {', '.join(places) or 'none'}.",
    )
    return places[label]


def _run_hash(record: dict[str, Any], step: int) -> str:
    """Stands for a run's weights at a step, without reading them. Records store it."""
    config = record["config"]
    origin = record["model"]["sha256"], record["data"]["sha256"], record["method"], config["seed"]
    warm_start = [value for key, value in config["warm_start"].items() if key != "data"]
    return hashlib.sha256(repr((origin, warm_start, step)).encode()).hexdigest()


def _read_notes(path: Path, step: int) -> dict[str, Any]:
    with Checkpoints(path) as saved:
        return saved.notes(step)


def _load_run(
    path: Path,
    step: int,
    base: Callable[[], ModelSource],
    is_quantized: bool,
    mesh: Mesh,
    wanted: Callable[[str], bool] = _all_weights,
) -> Weights:
    """An int8 base comes back in float32, but still rounded, as the adapter knew it."""
    with Checkpoints(path) as saved:
        shapes = saved.notes(step)["shapes"]
        abstract = {
            tree: {
                name: jax.ShapeDtypeStruct(tuple(shape), "float32")
                for name, shape in tree_shapes.items()
                if wanted(base_name(name) if is_step(name) else name)
            }
            for tree, tree_shapes in shapes.items()
        }
        trees = saved.restore(step, sharding.abstract(mesh, abstract))
    frozen = int8.restore(trees.get("frozen", {}))
    if "frozen" not in trees and any(map(lora.is_adapter, shapes["params"])):
        frozen = checkpoint_io.load_weights(base(), mesh, wanted)
        for name in filter(is_matrix, list(frozen) if is_quantized else ()):
            frozen |= int8.restore(int8.quantize(name, frozen[name]))
    return frozen | trees["params"]


def _base(folder: RunFolder, recorded: dict[str, Any], family: str | None) -> ModelSource:
    """The Transformers checkpoint on which the run trained its adapter."""
    base = find_model(recorded["name"], recorded["revision"], families.families_with(family))
    require(
        base.has_weights_of(recorded),
        f"The adapter in {folder.location} was trained on other weights than {base.name} has now.",
    )
    return checkpoint_io.with_tied(base, False) if recorded.get("own_head") else base
