"""Training with TRL needs newer libraries than the rest of veg-rl, which must install beside verl's pins."""

from importlib.metadata import version

from packaging.version import Version

from veg_rl.errors import InputError

FLOORS = {"transformers": "5.17", "trl": "1.20"}  # those of the extra `train`
TRL_CAP = "1.22"


def check_versions() -> None:
    """Call it before importing TRL, which would otherwise fail on some name that it lacks."""
    found = {name: version(name) for name in FLOORS}
    if Version(found["trl"]).release >= Version(TRL_CAP).release:
        raise InputError(
            f"VegTrainer overrides private methods of TRL, and needs a version under {TRL_CAP} (this is "
            f"{found['trl']}). Run `pip install '.[train]'` in veg-rl's folder"
        )
    if old := [name for name in FLOORS if Version(found[name]).release < Version(FLOORS[name]).release]:
        needs = " and ".join(f"{name} {FLOORS[name]} or newer (this is {found[name]})" for name in old)
        raise InputError(
            f"VegTrainer, the recipe and `teach` need {needs}. Run `pip install '.[train]'` in veg-rl's "
            "folder. If verl is installed here, use another environment, because verl needs the older ones"
        )
