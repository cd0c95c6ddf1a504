"""A plugin that runs vLLM's CPU attention on writehead. VLLM_PLUGINS=writehead turns it on.

_paged.py turns block tables and slots into C calls, and does not import vLLM. _backend.py and
_mla.py are vLLM's attention back ends on top of it, and _platform.py makes vLLM choose them.
"""

import os

# The minor releases that the plugin has run on. vLLM's back-end interface changes in most of them.
RELEASES = ("0.32", "0.36")


def register() -> None:
    """The entry point, which vLLM calls in each of its processes.

    vLLM loads every installed plugin if VLLM_PLUGINS is not set, so being called is no request."""
    if "writehead" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise NotImplementedError(
            f"writehead's plugin supports vLLM {' and '.join(RELEASES)}, but this is "
            f"{vllm.__version__}; install one of those, or take writehead out of VLLM_PLUGINS"
        )
    from writehead.vllm._platform import install

    install()
