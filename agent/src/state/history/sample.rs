//! Where one hold stands, as the timeline needs it. This is a stored format.

use resource_manager::{
    CpuRequest, Device, DeviceState, Hold, HoldId, Ledger, Obstacle, Phase, Stage, UserId,
};
use serde::{Deserialize, Serialize};

use crate::explain::{self, Told};

/// A sample is kept for every hold, and written again in each file.
const MAX_LANES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// In microseconds since 1970.
    pub since_us: u64,
    pub id: HoldId,
    pub name: String,
    pub user: UserId,
    pub state: State,
    #[serde(flatten)]
    pub lanes: Lanes,
    /// Those of its devices, or of those that it waits for, that are being reset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resetting: Vec<String>,
    #[serde(default, skip_serializing_if = "Told::is_empty")]
    pub detail: Told,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Waiting,
    Reserved,
    Running,
    Draining,
    Stuck,
    Abandoned,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lanes {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cpus: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<String>,
}

impl Sample {
    pub fn of(ledger: &Ledger, hold: &Hold, since_us: u64) -> Self {
        let obstacles = ledger.obstacles(hold.id);
        let state = match &hold.phase {
            Phase::Draining(_, drain) => match drain.stage {
                Stage::Stuck | Stage::Leaked => State::Stuck,
                Stage::Abandoned => State::Abandoned,
                _ => State::Draining,
            },
            // One of a pod's containers can wait while the others run.
            _ if hold.grant().is_none() || !obstacles.is_empty() => State::Waiting,
            Phase::Running(_) => State::Running,
            Phase::Waiting | Phase::Reserved(_) => State::Reserved,
        };
        let wanted = obstacles.iter().filter_map(|obstacle| match obstacle {
            Obstacle::Device(device, _) => Some(device),
            _ => None,
        });
        let is_resetting =
            |device: &&Device| ledger.device_state(device) == Some(&DeviceState::Resetting);
        let resetting = hold.kept_devices().iter().chain(wanted).filter(is_resetting);
        let detail = Told::of(hold, |viewer| {
            let cause = hold.drain().map(|drain| drain.cause.phrase().to_owned());
            let obstacles =
                explain::obstacles(ledger, viewer, hold).into_iter().map(|reason| reason.text);
            let all = cause.into_iter().chain(obstacles).collect::<Vec<_>>().join("; ");
            // A wait's reasons change with each step of the queue, and those are not sampled.
            let is_first = state == State::Waiting && !all.is_empty();
            if is_first { format!("at first, {all}") } else { all }
        });
        Self {
            since_us,
            id: hold.id,
            name: hold.request.name.to_string(),
            user: hold.request.user,
            state,
            lanes: Lanes::of(hold, state),
            resetting: resetting.map(|device| device.path.clone()).collect(),
            detail,
        }
    }

    /// Whether both belong to one span.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.state, &self.lanes, &self.resetting) == (other.state, &other.lanes, &other.resetting)
    }
}

impl Lanes {
    fn of(hold: &Hold, state: State) -> Self {
        let (request, waits) = (&hold.request, state == State::Waiting);
        let grant = hold.grant().filter(|_| !waits).cloned().unwrap_or_else(|| request.exact());
        let mut others = Vec::new();
        if waits {
            let any = matches!(request.cpus, CpuRequest::Count(_)) || hold.needs_cpus();
            others.extend(any.then(|| "any CPU".to_owned()));
            others.extend(request.class_counts().iter().map(|(class, _)| format!("class {class}")));
        }
        if grant.cpus.is_empty() && others.is_empty() && !hold.is_vacated() {
            others.push(if hold.is_abandoned() { "nothing held" } else { "shared CPUs" }.into());
        }
        Self {
            cpus: grant.cpus.to_string(),
            devices: grant.devices.into_iter().map(|own| own.path).take(MAX_LANES).collect(),
            volumes: grant.volumes.into_iter().map(|own| own.path).take(MAX_LANES).collect(),
            others,
        }
    }
}
