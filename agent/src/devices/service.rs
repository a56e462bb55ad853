//! Tells a standing service of the host from a leak, a container, or a user's stray process.
//!
//! Such a service is a system unit's own process, root's or a system user's, in no job and no login session.

use std::ops::RangeInclusive;
use std::path::Path;

use super::allow::identity;
use crate::linux::host;
use crate::linux::process::{Membership, login_user, real_user};

/// Fixed system users, systemd's dynamic ones, and `nobody`.
const SYSTEM_USERS: [RangeInclusive<u32>; 3] = [0..=999, 61184..=65519, 65534..=65534];

pub const STEP_DAEMON: &str = "slurmstepd";

/// The unit whose own process this is, if it is a standing service. Can block.
pub fn unit_of(pid: u32, membership: &Membership) -> Option<String> {
    let unit = unit(membership, real_user(pid)?, login_user(pid))?;
    let is_hosts = |part: &str| {
        let theirs = identity(format!("/proc/{pid}/{part}"));
        theirs.is_some() && theirs == identity(format!("/proc/{}/{part}", host::process()))
    };
    // A container can be a unit too.
    (is_hosts("root") && is_hosts("ns/pid")).then(|| unit.to_owned())
}

fn unit(membership: &Membership, user: u32, login: Option<u32>) -> Option<&str> {
    let is_system = |uid| SYSTEM_USERS.iter().any(|range| range.contains(&uid));
    if !is_system(user) {
        return None;
    }
    if membership.is_slurm_step_daemon() {
        return Some(STEP_DAEMON);
    }
    let names: Vec<_> =
        Path::new(membership.unified()?).iter().filter_map(|name| name.to_str()).collect();
    let session = names
        .iter()
        .find_map(|name| name.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok());
    match login.or(session) {
        _ if membership.is_in_slurm_job() => None,
        // A display manager runs its greeter and its X server in a system user's session.
        Some(uid) if uid != 0 && is_system(uid) => names.last().copied(),
        Some(_) => None,
        None => names.into_iter().find(|name| name.ends_with(".service") || *name == "init.scope"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_system_units_own_process_outside_every_session_and_job_is_one() {
        let job = "/system.slice/slurmstepd.scope/job_7/step_0";
        for (path, user, login, expected) in [
            ("/system.slice/nvidia-gridd.service", 0, None, Some("nvidia-gridd.service")),
            ("/runtime.slice/mps.service/server", 998, None, Some("mps.service")),
            ("/init.scope", 0, None, Some("init.scope")),
            ("/user.slice/user-120.slice/session-c1.scope", 0, Some(120), Some("session-c1.scope")),
            (&format!("{job}/slurm"), 0, None, Some("slurmstepd")),
            ("/system.slice/node_slurmstepd.scope/system", 0, None, Some("slurmstepd")),
            (&format!("{job}/user/task_0"), 0, None, None),
            (&format!("{job}/user/slurm"), 0, None, None),
            ("/system.slice/jupyterhub.service", 1000, None, None),
            ("/system.slice/cron.service", 0, Some(0), None),
            ("/system.slice/ssh.service", 0, Some(1000), None),
            ("/user.slice/user-0.slice/user@0.service/app.slice/a.service", 0, None, None),
            ("/system.slice/docker-0a1b.scope", 0, None, None),
            ("/", 0, None, None),
        ] {
            assert_eq!(unit(&Membership(format!("0::{path}")), user, login), expected, "{path}");
        }
    }
}
