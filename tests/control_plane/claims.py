"""Engines with ResourceClaims, made from the shipped example."""

import json

from tests.control_plane.cluster import soon
from tests.deploy.pods import manifests


def grant_rights(cluster, without=None):
    """The example's service account, with all of its rights or all but those on one resource."""
    shipped = manifests("dra")
    role = shipped["Role"]
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != [without]]
    cluster.create(shipped["ServiceAccount"], role, shipped["RoleBinding"])
    # The API server reads its rules from a cache.
    for rule in role["rules"]:
        (group,), (resource,) = rule["apiGroups"], rule["resources"]
        soon(lambda: may(cluster, "get", group, resource))  # noqa: B023


def may(cluster, verb, group, resource):
    user = f"system:serviceaccount:{cluster.namespace}:gpuledger-engine"
    action = {"namespace": cluster.namespace, "verb": verb, "group": group, "resource": resource}
    review = {"spec": {"user": user, "resourceAttributes": action}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return cluster.plane.call("POST", path, review)["status"]["allowed"]


def engine(name, memory="12Gi", replicas=1):
    """The example's ResourceClaimTemplate and Deployment, under another name and size."""
    text = json.dumps(manifests("dra")).replace('"chat"', f'"{name}"').replace("12Gi", memory)
    copy = json.loads(text)
    copy["Deployment"]["spec"]["replicas"] = replicas
    return copy["ResourceClaimTemplate"], copy["Deployment"]
