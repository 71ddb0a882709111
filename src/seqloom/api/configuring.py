"""From a recipe and overrides to the builder of a run, and to the assets that it starts with."""

import json

from seqloom import recipes
from seqloom.api.loading import open_model
from seqloom.errors import InputError, log
from seqloom.files import PathLike
from seqloom.formats.splits import splits_in
from seqloom.formats.text import suffix_of
from seqloom.settings.changes import resolve_for_fine_tuning
from seqloom.settings.data import as_paths
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat, Overrides, nest, normalise_keys
from seqloom.stored import read_stored_recipe
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Assets, Builder, Bundle
from seqloom.tasks.sizing import SIZE, keys_that_fix_the_shape


class NewRun:
    """A run that has not begun. Its settings are checked at once, before any data is read."""

    def __init__(self, recipe: Flat, overrides: Overrides) -> None:
        self._given = given = normalise_keys(overrides)
        given |= _splits_of_folders(recipe | given)
        kind = find_builder(recipe.get("task"))
        self._recipe = recipe = _open_to_sizing(kind, recipe, given)
        chosen = recipe | given
        self.origin = (kind.settings_class.defaults | chosen).get("train.init_from")
        source = open_source(self.origin, kind) if self.origin else None
        self._source = source
        if source is None:
            self._builder = make_builder(recipe, given)
        else:
            self._builder = _fine_tuning_builder(kind, source, recipe, given)

        settings = self._builder.settings
        is_auto = getattr(settings.model, "size", None) == "auto" and SIZE not in settings.idle()
        fixed = keys_that_fix_the_shape(chosen)
        self.open_keys: list[str] = []
        """The settings that are left to the rule of sizing."""
        if kind.sizes and is_auto and not fixed:
            acting = settings.flat().keys() - chosen.keys()
            self.open_keys = [key for key in kind.sizes.standard if key in acting]
        elif is_auto and SIZE in given:
            log.warning("%s is set, so model.size=auto chooses nothing", fixed[0])

    def choose_size(self, ranks: int = 1) -> Flat:
        """Measure the corpus, and choose the settings that are open."""
        if not self.open_keys:
            return {}
        size = self._builder.choose_size(self._builder.measure_corpus(), ranks)
        return {key: size[key] for key in self.open_keys}

    def builder(self, size: Flat) -> Builder:
        """Return the builder at that size, which becomes ordinary settings."""
        if not size:
            return self._builder
        schema = self._builder.settings_class
        return self._builder.resized(resolve(schema, self._recipe, self._given, implied=size))

    def assets(self, builder: Builder) -> Assets:
        if self._source is None:
            return builder.learn_assets()
        return builder.assets_from(self._source)

    def take_source(self) -> Bundle | None:
        """Hand over the model of `train.init_from`, which then need not stay in memory."""
        source, self._source = self._source, None
        return source


def read_recipe(recipe: PathLike) -> Flat:
    """Read a built-in recipe by name, a TOML file, or the `.cfg` file of MXNet's speech example."""
    path = recipes.find_recipe(recipe)
    if suffix_of(path) in (".cfg", ".ini"):
        from seqloom.tasks.speech.acoustic.cfg import read_cfg

        return read_cfg(path)
    return read_stored_recipe(path)


def recipe_to_edit(name: str) -> str:
    """Return a built-in recipe. One that only names its task gets the defaults, as comments."""
    text = recipes.text_of(name)
    recipe = read_recipe(name)
    if len(recipe) > 1:
        return text
    lines = [text, "# The defaults follow. The data, the start and the budget may imply others."]
    for section, keys in nest(make_builder(recipe).settings.flat()).items():
        if section != "task":
            lines += ["", f"[{section}]"]
            lines += [f"# {key} = {json.dumps(value)}" for key, value in keys.items()]
    return "\n".join(lines) + "\n"


def make_builder(recipe: Flat, overrides: Overrides = None) -> Builder:
    """Resolve the settings, with the standard size for any that sizing would choose."""
    kind = find_builder(recipe.get("task"))
    return kind(resolve(kind.settings_class, recipe, overrides))


def open_source(origin: PathLike, kind: type[Builder]) -> Bundle:
    """Open the model of `train.init_from`. A hub is asked only for a task that its models serve."""
    return open_model(origin, may_download=kind.is_on_hub)


def _splits_of_folders(chosen: Flat) -> Flat:
    """Where a training corpus is a folder of splits, name each split that is not yet named."""
    try:
        paths = as_paths(chosen.get("data.train"))
    except ValueError:  # the schema says what is wrong with it
        return {}
    corpora: dict[str, list[str]] = {}
    for path in paths:
        for split, found in (splits_in(path) or {"train": [path]}).items():
            if split == "train" or not chosen.get(f"data.{split}"):
                corpora.setdefault(f"data.{split}", []).extend(found)
    if corpora.get("data.train", []) == paths:
        return {}
    said = (f"{key}={','.join(found)}" for key, found in corpora.items())
    log.info("the folder has splits, and is read as %s", " ".join(said))
    return corpora


def _fine_tuning_builder(kind: type[Builder], source: Bundle, recipe: Flat, given: Flat) -> Builder:
    if not isinstance(source.builder, kind) and source.settings.task not in kind.starts_from:
        raise InputError(
            f"train.init_from is a {source.settings.task} model, "
            f"but the recipe is for {recipe['task']}"
        )
    schema, implied = kind.settings_class, kind.implied_by(source, recipe | given)
    if "train.tune" in implied:  # it is the value that was chosen, with `auto` settled
        given = given | {"train.tune": implied["train.tune"]}
    return kind(resolve_for_fine_tuning(schema, source.settings, recipe, given, implied))


def _open_to_sizing(kind: type[Builder], recipe: Flat, given: Flat) -> Flat:
    """An override of `model.size` replaces the size that the recipe has."""
    fixed = keys_that_fix_the_shape(given) or recipe.get("train.init_from")
    if not kind.sizes or not given.get(SIZE) or fixed:
        return recipe
    return {key: value for key, value in recipe.items() if key not in kind.sizes.standard}
