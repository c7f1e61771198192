"""What a model costs: as the user states it, else from our table, else from the price library."""

from functools import cache

from foldrun.catalog.data import read_table
from foldrun.catalog.presets import PRESETS, Preset, preset_name
from foldrun.catalog.settings import Price, ProviderSettings
from foldrun.catalog.tariff import Rate, Tariff

FREE = Price(0, 0)


@cache
def own_prices() -> dict[str, dict[str, dict[int, Price]]]:
    return read_table("prices.yaml", dict[str, dict[str, dict[int, Price]]])


def tariff_of(settings: ProviderSettings | None, model_id: str) -> Tariff | None:
    """None when the price is unknown. Needs no key and no network."""
    settings = settings or ProviderSettings()
    name = preset_name(settings)
    if stated := settings.prices.get(model_id, FREE if name == "local" else None):
        return Tariff((Rate({0: stated}),))
    preset = PRESETS[name] if name else Preset()
    if preset.self_hosted:
        return None  # a vendor's price for a model of the same name says nothing about this server
    for vendor, models in own_prices().items():
        if model_id in models and preset.priced_as in (vendor, None):
            return Tariff((Rate(models[model_id]),))
    from foldrun.catalog.price_library import look_up

    return look_up(preset.priced_as, model_id)
