//! Which parts of its volumes a container's spec lets it write to.

use kube::api::ObjectMeta;
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mounts {
    volume_mounts: Vec<Mount>,
    volume_devices: Vec<Mount>,
    env: Vec<Variable>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mount {
    name: String,
    read_only: bool,
    sub_path: String,
    sub_path_expr: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    name: String,
    value: String,
    value_from: Option<serde_json::Value>,
}

impl Mounts {
    /// The name of each volume that is mounted writable, and the subPath.
    pub fn writable<'a>(
        &'a self,
        pod: &'a ObjectMeta,
        node: &'a str,
    ) -> impl Iterator<Item = (&'a str, String)> {
        let all =
            self.volume_mounts.iter().chain(&self.volume_devices).filter(|mount| !mount.read_only);
        all.map(move |Mount { name, sub_path, sub_path_expr, .. }| {
            let expanded = sub_path_expr.split('/').map_while(|part| self.expand(part, pod, node));
            let path = sub_path.clone() + &Vec::from_iter(expanded).join("/");
            (
                &**name,
                Vec::from_iter(path.split('/').filter(|part| !matches!(*part, "" | "."))).join("/"),
            )
        })
    }

    /// One directory's name with its `$(NAME)`s replaced. `None` if the pod's spec does not say enough,
    /// and then the pod counts as writing to all of the directory above.
    fn expand(&self, text: &str, pod: &ObjectMeta, node: &str) -> Option<String> {
        let Some((before, rest)) = text.split_once('$') else { return Some(text.to_owned()) };
        let (name, after) = rest.strip_prefix('(')?.split_once(')')?;
        let variable = self.env.iter().rfind(|variable| variable.name == name)?;
        let value = match &variable.value_from {
            None => Some(&*variable.value).filter(|value| !value.contains('$')),
            Some(source) => field(source["fieldRef"]["fieldPath"].as_str()?, pod, node),
        };
        Some(format!("{before}{}{}", value?, self.expand(after, pod, node)?))
    }
}

fn field<'a>(path: &str, pod: &'a ObjectMeta, node: &'a str) -> Option<&'a str> {
    match path {
        "metadata.name" => pod.name.as_deref(),
        "metadata.namespace" => pod.namespace.as_deref(),
        "metadata.uid" => pod.uid.as_deref(),
        "spec.nodeName" => Some(node),
        // A label can change before the container is created.
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sub_path_is_known_as_far_as_the_spec_tells_it() {
        let env = json!([
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "APP", "value": "db"},
            {"name": "SECRET", "valueFrom": {"secretKeyRef": {}}},
        ]);
        let pod = ObjectMeta { name: Some("db-0".into()), ..ObjectMeta::default() };
        for (mount, expected) in [
            (json!({}), Some("")),
            (json!({"readOnly": true}), None),
            (json!({"subPath": "./a//b/"}), Some("a/b")),
            (json!({"subPathExpr": "$(APP)/of-$(POD).$(APP)"}), Some("db/of-db-0.db")),
            (json!({"subPathExpr": "$(APP)/x$(SECRET)/y"}), Some("db")),
            (json!({"subPathExpr": "$(UNSET)"}), Some("")),
            (json!({"subPathExpr": "a/$$(APP)"}), Some("a")),
        ] {
            let mounts: Mounts =
                serde_json::from_value(json!({"env": env, "volumeMounts": [mount]})).unwrap();
            let found = mounts.writable(&pod, "node").next().map(|(_, path)| path);
            assert_eq!(found.as_deref(), expected, "{mount}");
        }
    }
}
