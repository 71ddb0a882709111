"""The plural forms of a language, as Unicode's CLDR names them."""

from collections.abc import Mapping

from babel import Locale, UnknownLocaleError

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
_MAY_BE_EXACT = ("zero", "two", "other")  # Flutter and i18next use the first two in any language
_COUNTS = range(2, 200)


def plural_forms(given: Mapping[str, str], language: str, ordinal: bool = False) -> dict[str, str]:
    """Map each form that the translation needs to the given form that it translates.

    `given` has each form's text. One that is no category, such as `=0`, stays.
    """
    same = {form: form for form in given}
    try:
        locale = Locale.parse(language.replace("-", "_"))
    except (ValueError, TypeError, UnknownLocaleError):
        return same
    if "other" not in given:
        return same
    rule = locale.ordinal_form if ordinal else locale.plural_form
    forms = {form: form for form in given if form not in CATEGORIES}
    for form in CATEGORIES:
        if form in given and (form in rule.tags or (form in _MAY_BE_EXACT and not ordinal)):
            forms[form] = form
        elif form == "other" or (form in rule.tags and form != "one"):
            forms[form] = "other"
    # A form that also serves 21 must be able to show the number.
    if (
        "one" in forms
        and "one" in map(rule, _COUNTS)
        and _signs(given["one"]) < _signs(given["other"])
    ):
        forms["one"] = "other"
    return same if forms == same else forms


def _signs(text: str) -> int:
    return sum(map(text.count, "%{#"))
