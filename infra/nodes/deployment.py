"""What is to run on an inventory's nodes, and which of its replicas a run should use."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import SecretStr

from qedflow.core.config.settings import Endpoint
from qedflow.core.errors import ConfigError
from qedflow.core.frozen import Frozen
from qedflow.infra.nodes.container_spec import ContainerSpec, cautions, make_spec, needs_gpus
from qedflow.infra.nodes.inventory import Inventory
from qedflow.infra.nodes.keys import ServerKeys, ensure_keys
from qedflow.infra.nodes.ssh import located
from qedflow.serving.sglang.launch import plan_launch
from qedflow.serving.sglang.profile_checks import Demand
from qedflow.serving.sglang.profiles import Profile


class DeployedReplica(Frozen):
    nodes: tuple[str, ...]
    url: str
    outcome: Literal["started", "replaced", "unchanged", "failed"]
    settings: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    error: str = ""
    log: str = ""
    gone: bool = False
    """One of its containers was seen to be stopped or absent."""


@dataclass(frozen=True)
class Deployment:
    inventory: Inventory
    profile: Profile
    keys: ServerKeys
    replicas: Sequence[Sequence[ContainerSpec]]
    warnings: Sequence[str]

    def endpoint(self, replicas: Sequence[DeployedReplica], listed: Collection[str] = ()) -> Endpoint | None:
        """The replicas that are ready, and those already ``listed`` that may still serve."""
        ready = [replica for replica in replicas if replica.outcome != "failed"]
        if not ready:
            return None
        caps = [cap for replica in ready if (cap := replica.settings.get("max_running_requests"))]
        kept = {replica.url for replica in ready} | (set(listed) - {r.url for r in replicas if r.gone})
        urls = (f"{specs[0].node.root_url}/v1" for specs in self.replicas)
        return Endpoint(
            base_url=tuple(url for url in urls if url in kept),
            model=self.profile.model_name,
            api_key=self.keys.api_key,
            rented=True,
            gpus=self.profile.gpus_per_replica if needs_gpus(self.profile) else None,
            slots=min(caps, default=None),
        )


def prepare(inventory: Inventory, profile: Profile, demand: Demand | None = None) -> Deployment:
    """Everything that can be refused before a node is touched."""
    if profile.image is None:
        raise ConfigError(f"The profile {profile.name} names no image. Add --set image=NAME.")
    return _deployment(inventory, profile, demand, None, os.environ)


def preview(inventory: Inventory, profile: Profile, demand: Demand | None = None) -> Deployment:
    """With stand-ins for every secret, so that it can be printed. It writes nothing."""
    keys = ServerKeys(api_key=SecretStr("[key]"), admin_key=SecretStr("[key]"), deployment_id="[id]")
    environ = {name: f"${name}" for node in inventory.nodes for name in node.pass_env}
    return _deployment(inventory, profile, demand, keys, environ)


def _deployment(
    inventory: Inventory,
    profile: Profile,
    demand: Demand | None,
    keys: ServerKeys | None,
    environ: Mapping[str, str],
) -> Deployment:
    nodes, size = [located(node) for node in inventory.nodes], profile.nodes_per_replica
    launch = plan_launch(profile, [node.peer_address or node.address for node in nodes], demand)
    keys = keys or ensure_keys(inventory)
    specs = [make_spec(profile, *pair, keys, environ) for pair in zip(nodes, launch.nodes, strict=True)]
    starts = range(0, len(nodes), size)
    warnings = [*launch.warnings, *(c for at in starts for c in cautions(profile, nodes[at : at + size]))]
    if any(node.release for node in nodes):
        warnings += [
            f"{node.name} has no release command, so `down --release` will not end its rental."
            for node in nodes
            if not node.release
        ]
    replicas = [specs[at : at + size] for at in starts]
    return Deployment(inventory, profile, keys, replicas, list(dict.fromkeys(warnings)))
