import json
import re

import yaml

from support import ROOT


def panel_queries():
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def prometheus_rules():
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yaml").read_text())["groups"]
    return group["rules"]


def unserved_selectors(metrics):
    """Those of the dashboard's and the alerts' that match no line of `/metrics`."""
    queries = " ".join([*panel_queries(), *(rule["expr"] for rule in prometheus_rules())])
    selectors = set(re.findall(r"(sglang:\w+)(?:{(\w+=\"\w+\")})?", queries))
    assert len(selectors) > 10
    return sorted(s for s in selectors if not re.search(rf"^{s[0]}{{.*{s[1]}", metrics, re.M))
