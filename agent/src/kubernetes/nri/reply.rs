//! The replies that the runtime gets.

use prost::Message;
use resource_manager::pods::{Reply, Resources};

use super::api::{self, Event};
use crate::util::text::{clip, printable};

/// gRPC's status code. Others would make the runtime or the kubelet act on it.
const UNKNOWN: i32 = 2;
/// The same, for an agent that has not decided in time. The supervisor then does, so no runtime gets it.
pub const LATE: i32 = 4;
/// A refusal goes into the pod's status, and the logs of the runtime and the kubelet.
const MAX_REFUSAL_CHARS: usize = 4096;
const NO_QUOTA: i64 = -1;

pub type Answer = Result<Vec<u8>, api::Status>;

impl From<Answer> for api::Reply {
    fn from(answer: Answer) -> Self {
        match answer {
            Ok(payload) => Self { status: Some(api::Status::default()), payload },
            Err(status) => Self { status: Some(status), payload: Vec::new() },
        }
    }
}

impl From<api::Reply> for Answer {
    fn from(reply: api::Reply) -> Self {
        reply.status.filter(|status| status.code != 0).map_or(Ok(reply.payload), Err)
    }
}

pub fn late() -> api::Status {
    api::Status { code: LATE, message: String::new() }
}

pub fn encode(event: Event, id: &String, Reply { adjustment, updates }: &Reply) -> Vec<u8> {
    let update = |id: &String, new| api::Update {
        container_id: id.clone(),
        linux: Some(api::LinuxUpdate { resources: Some(resources(new)) }),
        // It may have exited meanwhile, which is no reason to fail another.
        ignore_failure: true,
    };
    let mut all: Vec<_> = updates.iter().map(|(id, new)| update(id, new)).collect();
    match event {
        Event::CreateContainer => {
            let adjust = |new| api::Adjustment {
                linux: Some(api::LinuxAdjustment { resources: Some(resources(new)) }),
            };
            api::Created { adjust: adjustment.as_ref().map(adjust), update: all }.encode_to_vec()
        }
        Event::UpdateContainer | Event::StopContainer => {
            all.extend(adjustment.as_ref().map(|new| update(id, new)));
            api::Updates { update: all, more: false }.encode_to_vec()
        }
        _ => Vec::new(),
    }
}

pub fn refusal(why: impl std::fmt::Display) -> api::Status {
    let message = format!("holdover: {}", clip(&printable(why), MAX_REFUSAL_CHARS));
    api::Status { code: UNKNOWN, message }
}

fn resources(Resources { cpus, mems, exclusive }: &Resources) -> api::Resources {
    let cpu = api::Cpu {
        shares: None,
        quota: exclusive.then_some(api::Signed { value: NO_QUOTA }),
        cpus: cpus.to_string(),
        mems: crate::linux::topology::list(mems),
    };
    api::Resources { cpu: Some(cpu), ..api::Resources::default() }
}
