"""The ways a build can fail."""

from collections.abc import Collection


class BuildError(Exception):
    """The recipe, the model or the machine is at fault. The message names the cause and the place."""


class VerifierError(BuildError):
    """A pass produced IR that breaks its level's rules: a fault in buildsys itself."""


class CheckFailed(BuildError):
    """Nothing was wrong with the request, but what it asked to check does not hold."""


class Refused(BuildError):
    """Code compiled, but into something that would run badly. Whoever raises it says what its `culprits` are."""

    def __init__(self, message: str, culprits: Collection[object] = ()) -> None:
        super().__init__(message)
        self.culprits = culprits
