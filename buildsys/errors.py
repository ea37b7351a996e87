"""The ways a build can fail."""


class BuildError(Exception):
    """The recipe, the model or the machine is at fault. The message names the cause and the place."""


class VerifierError(BuildError):
    """A pass produced IR that breaks its level's rules: a fault in buildsys itself."""


class CheckFailed(BuildError):
    """Nothing was wrong with the request, but what it asked to check does not hold."""
