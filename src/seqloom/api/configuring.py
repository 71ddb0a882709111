"""From a recipe and overrides to the builder of a run, and to the assets that it starts with."""

from seqloom.api.loading import open_model
from seqloom.api.runs import Overrides
from seqloom.data.text import suffix_of
from seqloom.errors import InputError, log
from seqloom.files import PathLike
from seqloom.recipes.toml import find_recipe, read_toml
from seqloom.settings.changes import resolve_for_fine_tuning
from seqloom.settings.resolve import resolve, with_defaults
from seqloom.settings.schema import Flat, normalise_keys
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Assets, Builder, Bundle
from seqloom.tasks.sizing import SIZE, keys_that_fix_the_shape


class NewRun:
    """A run that has not begun. Its settings are checked at once, before any data is read."""

    def __init__(self, recipe: Flat, overrides: Overrides) -> None:
        given = normalise_keys(overrides)
        kind = find_builder(recipe.get("task"))
        recipe = _open_to_sizing(kind, kind.suit_recipe(recipe, given), given)
        chosen_by_user = recipe | given
        self.origin = chosen_by_user.get("train.init_from")
        source = open_source(self.origin, kind) if self.origin else None
        self._inherited = source.assets if source else None
        if source is None:
            self._builder = make_builder(with_defaults(recipe, kind.defaults_for(None)), given)
        else:
            self._builder = _fine_tuning_builder(kind, source, recipe, given)

        settings = self._builder.settings.flat()
        fixed = keys_that_fix_the_shape(chosen_by_user)
        self.open_keys: list[str] = []
        """The settings that are left to the rule of sizing."""
        if kind.sizes and settings.get(SIZE) == "auto" and not fixed:
            acting = (key for key in kind.sizes.standard if key in settings)
            self.open_keys = [key for key in acting if key not in chosen_by_user]
        elif settings.get(SIZE) == "auto" and SIZE in given:
            log.warning("%s is set, so model.size=auto chooses nothing", fixed[0])

    def choose_size(self, ranks: int = 1) -> Flat:
        """Measure the corpus, and choose the settings that are open."""
        if not self.open_keys:
            return {}
        size = self._builder.choose_size(self._builder.measure_corpus(), ranks)
        return {key: size[key] for key in self.open_keys}

    def builder(self, size: Flat) -> Builder:
        """Return the builder at that size, which becomes ordinary settings."""
        settings = self._builder.settings
        flat = settings.flat()
        if not flat.pop(SIZE, None):
            return self._builder
        return self._builder.resized(resolve(type(settings), flat | size))

    def assets(self, builder: Builder) -> Assets:
        if self._inherited is None:
            return builder.learn_assets()
        return builder.adapt_assets(self._inherited)


def read_recipe(recipe: PathLike) -> Flat:
    """Read a built-in recipe by name, a TOML file, or the `.cfg` file of MXNet's speech example."""
    path = find_recipe(recipe)
    if suffix_of(path) in (".cfg", ".ini"):
        from seqloom.tasks.speech.acoustic.cfg import read_cfg

        return read_cfg(path)
    return read_toml(path)


def make_builder(recipe: Flat, overrides: Overrides = None) -> Builder:
    """Resolve the settings, with the standard size for any that sizing would choose."""
    kind = find_builder(recipe.get("task"))
    return kind(resolve(kind.settings_class, _with_standard_size(kind, recipe), overrides))


def open_source(origin: PathLike, kind: type[Builder]) -> Bundle:
    """Open the model of `train.init_from`. A hub is asked only for a task that its models serve."""
    return open_model(origin, may_download=kind.is_on_hub)


def _fine_tuning_builder(kind: type[Builder], source: Bundle, recipe: Flat, given: Flat) -> Builder:
    if not isinstance(source.builder, kind) and source.settings.task not in kind.starts_from:
        raise InputError(
            f"train.init_from is a {source.settings.task} model, "
            f"but the recipe is for {recipe['task']}"
        )
    recipe = with_defaults(_with_standard_size(kind, recipe), kind.defaults_for(source))
    return kind(resolve_for_fine_tuning(kind.settings_class, source.settings, recipe, given))


def _open_to_sizing(kind: type[Builder], recipe: Flat, given: Flat) -> Flat:
    """An override of `model.size` replaces the size that the recipe has."""
    fixed = keys_that_fix_the_shape(given) or recipe.get("train.init_from")
    if not kind.sizes or not given.get(SIZE) or fixed:
        return recipe
    kept = {key: value for key, value in recipe.items() if key not in kind.sizes.standard}
    return kept | {SIZE: given[SIZE]}


def _with_standard_size(kind: type[Builder], recipe: Flat) -> Flat:
    """Fill in the keys of the standard size that can act beside the recipe's own."""
    if not kind.sizes or SIZE not in recipe:
        return recipe
    schema = kind.settings_class.by_key()
    standard = {
        key: value
        for key, value in kind.sizes.standard.items()
        if all(x.key not in recipe or x.holds(recipe) for x in schema[key].conditions)
    }
    return with_defaults(recipe, standard)
