"""Kubernetes manifests: any workload's containers, with what their operators add to them."""

import posixpath
import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command, Reading, Software, Word
from sgl_dsv4_pools.launchfiles.documents import Node
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.shell.programs import LAUNCH, unseen_variables
from sgl_dsv4_pools.launchfiles.shell.scripts import read_container
from sgl_dsv4_pools.launchfiles.unknown import unknown

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_FIELD = re.compile(r"metadata\.(labels|annotations)\[['\"](.+)['\"]\]")
_NO_METADATA = Node(None, "")
_STORES = {"configMap": "ConfigMap", "secret": "Secret"}


class _Pod(NamedTuple):
    spec: Node
    name: str
    injected: dict[str, str] = {}  # noqa: RUF012 - never changed
    metadata: Node = _NO_METADATA


def is_manifest(document: Node) -> bool:
    return isinstance(document.value, dict) and {"kind", "apiVersion"} <= document.value.keys()


def objects(documents: Sequence[Node]) -> Iterator[Node]:
    for document in documents:
        if document.get("kind").text.endswith("List"):
            yield from objects(document.get("items").listed())
        else:
            yield document


class Cluster:
    """All objects of all files, as a workload may take its variables from another file's."""

    def __init__(self, documents: Sequence[Node], reading: Reading) -> None:
        self._reading = reading
        self._stores: dict[tuple[str, str], list[Node]] = {}
        for document in documents:
            if (kind := document.get("kind").text) in _STORES.values():
                key = kind, document.get("metadata", "name").text
                self._stores.setdefault(key, []).append(document)

    def commands(self, workload: Node) -> Iterator[Command]:
        kind, spec = workload.get("kind").text, workload.get("spec")
        name, namespace = (workload.get("metadata", key).text for key in ("name", "namespace"))
        if kind == "Kustomization":
            raise ConfigError(
                f"{workload.place}: Kustomize's patches are not applied here. "
                "Run: kustomize build FOLDER | dsv4-pools check -"
            )
        if kind == "CustomResourceDefinition":
            return
        pods = list(_KINDS.get(kind, _pods)(workload if kind == "Pod" else spec))
        if not pods and (word := next((w for w in _texts(spec) if LAUNCH.search(w.text)), None)):
            message = (
                f"this {kind[:60]} names SGLang's launcher outside any container, so it is not "
                "checked. Pass its command with --prefill, --decode or --server."
            )
            self._reading.remarks.append(Finding("warning", word.place, message))
        for pod in pods:
            for container in pod.spec.get("containers").listed():
                for command in self._container(container, pod, workload):
                    named = f"{name} {pod.name}"
                    yield replace(command, group=workload.place, name=named, namespace=namespace)

    def _container(self, container: Node, pod: _Pod, workload: Node) -> Iterator[Command]:
        remarks: list[Finding] = []
        variables = {name: Word(text, pod.spec.place) for name, text in pod.injected.items()}
        for source in container.get("envFrom").listed():
            variables |= self._all_of(source, workload, remarks)
        for entry in container.get("env").listed():
            name = entry.get("name").text
            if entry.get("valueFrom").value is None:
                variables[name] = self._expanded(entry.get("value"), variables)
            elif (field := _field(entry.get("valueFrom", "fieldRef"), pod, workload)).value:
                variables[name] = field.word
            elif word := self._one_of(name, entry.get("valueFrom"), workload):
                variables[name] = word
        nodes = [*container.get("command").listed(), *container.get("args").listed()]
        words = [self._expanded(node, variables) for node in nodes]
        folder, image = container.get("workingDir").text or "/", container.get("image")
        software = Software(image.word if image.text else None)
        mounts = Mounts(self._reading, folder, software=software)
        for mount in container.get("volumeMounts").listed():
            mounts.texts.update(self._mounted(mount, pod.spec, workload))
        for command in read_container(words, variables, mounts):
            yield replace(command, remarks=(*command.remarks, *remarks))

    def _expanded(self, node: Node, variables: dict[str, Word]) -> Word:
        def value(reference: re.Match[str]) -> str:
            name = reference[1]
            if name in variables:
                return variables[name].text
            if name is None:
                return "$"
            # Kubernetes leaves it as it is, and a shell then takes `$(hostname)` for a command.
            left = unknown(reference[0]) if name.isupper() else reference[0]
            return self._reading.supplied.get(name, left)

        return Word(_REFERENCE.sub(value, node.text), node.place)

    def _all_of(self, source: Node, workload: Node, remarks: list[Finding]) -> dict[str, Word]:
        for field, kind in _STORES.items():
            if name := source.get(f"{field}Ref", "name").text:
                data = self._data(kind, name, workload)
                if data is not None:
                    return {source.get("prefix").text + key: word for key, word in data.items()}
                remark = unseen_variables(source.place, f"the {kind} {name}")
                remarks.append(remark._replace(severity="note") if kind == "Secret" else remark)
                return self._reading.supplied_words()
        return {}

    def _one_of(self, name: str, source: Node, workload: Node) -> Word | None:
        for field, kind in _STORES.items():
            reference = source.get(f"{field}KeyRef")
            data = self._data(kind, reference.get("name").text, workload)
            if data is not None and (word := data.get(reference.get("key").text)):
                return word
            if data is not None and reference.get("optional").data is True:
                return None
        return Word(self._reading.supplied.get(name, unknown(f"$({name})")), source.place)

    def _mounted(self, mount: Node, pod: Node, workload: Node) -> Iterator[tuple[str, Word]]:
        point, part = mount.get("mountPath").text, mount.get("subPath").text
        volumes = pod.get("volumes").listed()
        for volume in (v for v in volumes if v.get("name").text == mount.get("name").text):
            for holder in (volume, *volume.get("projected", "sources").listed()):
                for field, kind in _STORES.items():
                    source = holder.get(field)
                    name = source.get("name").text or source.get("secretName").text
                    data = self._data(kind, name, workload) or {}
                    items = source.get("items").listed()
                    keys = {item.get("path").text: item.get("key").text for item in items}
                    for path, key in (keys or {key: key for key in data}).items():
                        if key in data and part in ("", path):
                            whole = point if part else posixpath.join(point, path)
                            yield posixpath.normpath(whole), data[key]

    def _data(self, kind: str, name: str, workload: Node) -> dict[str, Word] | None:
        """Of those by that name in the workload's namespace, the nearest to its file."""
        namespace = workload.get("metadata", "namespace").text
        stores = [
            store
            for store in self._stores.get((kind, name), ())
            if not namespace or store.get("metadata", "namespace").text in ("", namespace)
        ]
        if not stores:
            return None
        store = max(stores, key=lambda s: len(posixpath.commonprefix([s.place, workload.place])))
        data = {key: node.word for key, node in store.get("data").items().items()}
        if kind == "Secret":
            data = {key: _decoded(word) for key, word in data.items()}
        return data | {key: node.word for key, node in store.get("stringData").items().items()}


def _decoded(word: Word) -> Word:
    try:
        return Word(b64decode(word.text).decode(errors="replace"), word.place)
    except ValueError:
        raise ConfigError(f"{word.place}: a Secret's data is base64. Use stringData.") from None


def _field(reference: Node, pod: _Pod, workload: Node) -> Node:
    """Null unless the manifest holds it."""
    path = reference.get("fieldPath").text
    if path == "metadata.namespace":
        return workload.get("metadata", "namespace")
    keyed = _FIELD.fullmatch(path)
    return pod.metadata.get(*keyed.groups()) if keyed else _NO_METADATA


def _pods(
    node: Node,
    name: str = "",
    injected: dict[str, str] | None = None,
    metadata: Node = _NO_METADATA,
) -> Iterator[_Pod]:
    """Wherever they are, so that a kind that is not named here is read too."""
    if isinstance(node.value, list):
        for child in node.value:
            yield from _pods(child, name, injected)
    elif isinstance(node.value, dict):
        # Some operators, such as OME and KServe, keep the main container in a field of its own.
        lone = [child for child in node.value.values() if _is_container(child)]
        if containers := [*node.get("containers").listed(), *lone]:
            spec = Node(node.value | {"containers": Node(containers, node.place)}, node.place)
            yield _Pod(spec, name, injected or {}, metadata)
        for key, child in node.value.items():
            if not (key.lower().endswith("containers") or _is_container(child)):
                yield from _pods(child, name, injected, node.get("metadata"))


def _is_container(node: Node) -> bool:
    """As against a probe or a hook, which has a command and nothing else."""
    if not isinstance(node.value, dict) or not node.value.keys() & {"image", "name", "env"}:
        return False
    return any(isinstance(node.get(key).value, list) for key in ("command", "args"))


def _texts(node: Node) -> Iterator[Word]:
    if isinstance(node.value, str):
        yield node.word
    elif node.value:
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _texts(child)


def _leader_worker_set(spec: Node) -> Iterator[_Pod]:
    size = spec.get("leaderWorkerTemplate", "size").text or "1"
    return _pods(spec, injected={"LWS_GROUP_SIZE": size})


def _role_based_group(spec: Node) -> Iterator[_Pod]:
    shared = {t.get("name").text: t.get("template") for t in spec.get("roleTemplates").listed()}
    for role in spec.get("roles").listed():
        keys = ("standalonePattern", "leaderWorkerPattern", "leaderWorkerSet")
        pattern = next((role.get(key) for key in keys if role.get(key).value), role)
        holder = (
            pattern if pattern.get("template").value or pattern.get("templateRef").value else role
        )
        template, reference = holder.get("template"), holder.get("templateRef")
        if reference.value:
            if (name := reference.get("name").text) not in shared:
                raise ConfigError(f"{reference.place}: roleTemplates has no {name[:60]!r}. Add it.")
            template = _patched(shared[name], reference.get("patch"))
            template = _patched(template, holder.get("templatePatch"))
        size = pattern.get("size").text or "1"
        injected = {"LWS_GROUP_SIZE": size, "RBG_LWP_GROUP_SIZE": size}
        for part in ("Leader",) if size == "1" else ("Leader", "Worker"):
            pod = _patched(template, pattern.get(f"patch{part}Template"))
            pod = _patched(pod, pattern.get(f"{part.lower()}TemplatePatch"))
            yield from _pods(pod, role.get("name").text, injected)
        yield from _pods(role.get("customComponentsPattern"), role.get("name").text)


def _dynamo_graph(spec: Node) -> Iterator[_Pod]:
    shared = Node({"env": Node(spec.get("envs").listed() + spec.get("env").listed(), "")}, "")
    for component in spec.get("components").listed():
        pod = component.get("podTemplate", "spec")
        containers = [_patched(shared, each) for each in pod.get("containers").listed()]
        metadata = component.get("podTemplate", "metadata")
        yield _dynamo_pod(pod, containers, component.get("name").text, metadata)
    for name, service in spec.get("services").items().items():
        pod = service.get("extraPodSpec")
        main = _patched(shared, pod.get("mainContainer"))
        main = _patched(main, Node({"env": service.get("envs")}, service.place))
        if (secret := service.get("envFromSecret")).value:
            source = Node({"secretRef": Node({"name": secret}, secret.place)}, secret.place)
            sources = Node([source, *main.get("envFrom").listed()], secret.place)
            main = Node(main.items() | {"envFrom": sources}, main.place)
        yield _dynamo_pod(pod, [main], name, service.get("extraPodMetadata"))


def _dynamo_pod(pod: Node, containers: list[Node], name: str, metadata: Node) -> _Pod:
    """Dynamo's operator runs arguments without a command in a shell."""

    def with_shell(container: Node) -> Node:
        arguments = container.get("args").listed()
        if container.get("command").value or not arguments or arguments[0].text.startswith("-"):
            return container
        line = Node(" ".join(node.text for node in arguments), arguments[0].place)
        words = [Node("sh", line.place), Node("-c", line.place), line]
        return Node(container.items() | {"args": Node(words, line.place)}, container.place)

    listed = Node(list(map(with_shell, containers)), pod.place)
    return _Pod(Node(pod.items() | {"containers": listed}, pod.place), name, metadata=metadata)


def _patched(base: Node, patch: Node) -> Node:
    """A strategic merge: lists of named items are merged by name, and others replaced."""
    if patch.value is None:
        return base
    if isinstance(base.value, dict) and isinstance(patch.value, dict):
        changed = {key: _patched(base.get(key), node) for key, node in patch.value.items()}
        return Node(base.value | changed, patch.place)
    if isinstance(base.value, list) and isinstance(patch.value, list):
        items = [*base.value, *patch.value]
        if all(isinstance(item.value, dict) and "name" in item.value for item in items):
            by_name: dict[tuple[str, str], Node] = {}
            for item in items:
                key = item.get("name").text, item.get("mountPath").text
                is_variable = "value" in item.value or "valueFrom" in item.value
                by_name[key] = item if is_variable else _patched(by_name.get(key, item), item)
            return Node(list(by_name.values()), patch.place)
    return patch


_KINDS = {
    "LeaderWorkerSet": _leader_worker_set,
    "RoleBasedGroup": _role_based_group,
    "RoleBasedGroupSet": lambda spec: _role_based_group(
        spec.get("groupTemplate", "spec")
        if spec.get("groupTemplate").value
        else spec.get("template")
    ),
    "DynamoGraphDeployment": _dynamo_graph,
}
