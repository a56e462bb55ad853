//! The API server, as the caller may see it.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};

use super::Connection;
use crate::kubernetes::apiserver::client::{Error, client_for, request};
use crate::kubernetes::apiserver::objects;
use crate::util::failure::{Exit, Failure, Result};

pub const PARALLEL: usize = 16;

pub struct Cluster {
    pub client: Client,
    /// The one that the caller works in.
    pub namespace: String,
    pub agent_namespace: String,
    pub leases: Api<Lease>,
}

impl Cluster {
    pub async fn connect(args: Connection) -> Result<Self> {
        let Connection { namespace, agent_namespace, kubeconfig, context, user } = args;
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let mut config = match kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.map_err(|error| Error::Config(error.into()))?,
        };
        config.auth_info.impersonate = user.or(config.auth_info.impersonate);
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        let client = client_for(config)?;
        let leases = Api::namespaced(client.clone(), &agent_namespace);
        Ok(Self { client, namespace, agent_namespace, leases })
    }

    /// `None` if the caller may not list the agents' Leases.
    pub async fn leases(&self, selector: &str) -> Result<Option<Vec<Lease>>> {
        if_allowed("list the agents' Leases", objects::list(&self.leases, selector).await)
    }

    pub fn needs_role(&self, role: &str) -> String {
        format!("that takes the role holdover-{role} in the namespace {}", self.agent_namespace)
    }

    /// Those of these pods, each a `NAMESPACE/NAME`, that are in a namespace whose pods the caller may not list.
    pub async fn hidden<'a>(
        &self,
        pods: impl Iterator<Item = &'a String>,
    ) -> Result<BTreeSet<String>> {
        let pods: Vec<_> = pods.filter_map(|pod| Some((pod.split_once('/')?.0, pod))).collect();
        if pods.is_empty() || self.may_list_pods("").await? {
            return Ok(BTreeSet::new());
        }
        let namespaces = BTreeSet::from_iter(pods.iter().map(|(namespace, _)| *namespace));
        let check =
            async |namespace| Ok::<_, Failure>((namespace, self.may_list_pods(namespace).await?));
        let allowed: BTreeSet<_> =
            stream::iter(namespaces).map(check).buffer_unordered(PARALLEL).try_collect().await?;
        let hidden =
            pods.into_iter().filter(|(namespace, _)| !allowed.contains(&(*namespace, true)));
        Ok(hidden.map(|(_, pod)| pod.clone()).collect())
    }

    /// An empty name stands for all namespaces.
    async fn may_list_pods(&self, namespace: &str) -> Result<bool> {
        let [namespace, verb, resource] =
            [namespace, "list", "pods"].map(|word| Some(word.to_owned()));
        let resource_attributes =
            Some(ResourceAttributes { namespace, verb, resource, ..Default::default() });
        let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let answer =
            request(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await;
        Ok(answer.map_err(cannot("check your rights"))?.status.is_some_and(|status| status.allowed))
    }
}

pub fn cannot(operation: &str) -> impl Fn(Error) -> Failure {
    move |error| match error {
        Error::Transport(_) | Error::Timeout(_) => {
            Failure::new(Exit::Unreachable, format!("cannot reach the API server: {error}"))
        }
        _ => Failure::cannot(operation, error),
    }
}

/// `None` if the caller lacks the right.
pub fn if_allowed<T>(operation: &str, outcome: Result<T, Error>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_forbidden() => Ok(None),
        outcome => outcome.map(Some).map_err(cannot(operation)),
    }
}

/// Whether an object can have this name, so that it is safe in a path or a selector.
pub fn is_name(text: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric());
    text.split('.').all(|part| part.trim_matches('-') == part && is_word(&part.replace('-', "")))
}
