//! Resets devices between owners. A member with a reset command is dirty unless it is marked clean.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use resource_manager::{Device, DeviceState, NotReset};
use tokio::sync::Notify;
use tracing::{error, info};

use super::marks::{Mark, Marks, key};
use super::{Classes, Inventory, ScanContext, reset_command};
use crate::config::{Reset, When};
use crate::linux::devices;
use crate::linux::process::exited_with_zero;
use crate::util::Current;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::units::brief;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The tries to reset one dirty member.
#[derive(Default)]
struct Tries {
    /// When the one under way will have outlived its kill.
    running: Option<Instant>,
    /// The member was taken while that one ran.
    used_meanwhile: bool,
    failed: Option<Failed>,
}

struct Failed {
    report: String,
    pause: Duration,
    at: Instant,
}

struct State {
    marks: Marks,
    tries: BTreeMap<String, Tries>,
}

pub struct Resets {
    classes: Current<Classes>,
    /// The cgroup under which the commands run.
    cgroup: PathBuf,
    state: Mutex<State>,
    finished: Notify,
}

/// Ends every reset command under `cgroup`, and removes the marks.
pub fn remove_resets(state_dir: &Path, cgroup: &Path) {
    reset_command::end_all(cgroup);
    let _ = std::fs::remove_dir_all(state_dir.join(super::marks::DIR));
}

impl Resets {
    /// Reads this boot's marks, and ends any command that an earlier agent left running.
    pub fn open(
        classes: Current<Classes>,
        state_dir: &Path,
        boot: &str,
        cgroup: PathBuf,
    ) -> Arc<Self> {
        let state =
            Mutex::new(State { marks: Marks::open(state_dir, boot), tries: BTreeMap::new() });
        let resets = Self { classes, cgroup, state, finished: Notify::new() };
        resets.end_all();
        Arc::new(resets)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::util::lock(&self.state)
    }

    /// Kills every command. Its device stays dirty.
    pub fn end_all(&self) {
        reset_command::end_all(&self.cgroup);
    }

    /// Returns when a reset has ended, well or not.
    pub async fn finished(&self) {
        self.finished.notified().await;
    }

    /// Each device whose last reset failed.
    pub fn caveats(&self) -> Vec<String> {
        let state = self.state();
        let failed = |mark: Mark| {
            let failed = state.tries.get(&key(&mark.member))?.failed.as_ref()?;
            Some(format!("{} is out of service: {}", mark.member.path, failed.report))
        };
        state.marks.all().into_iter().filter_map(failed).collect()
    }

    /// Call before a device's new owner can start.
    pub fn mark_dirty(&self, device: &Device) {
        let State { marks, tries } = &mut *self.state();
        for mark in marks.of(device) {
            tries.entry(key(&mark.member)).and_modify(|tries| tries.used_meanwhile = true);
            marks.put(Mark { clean: false, ..mark });
        }
    }

    /// Call when any device may have been used without a grant.
    pub fn mark_all_dirty(&self) {
        let marks = self.state().marks.all();
        marks.iter().for_each(|mark| self.mark_dirty(&mark.member));
    }

    /// From now on, a restart of the agent leaves every member dirty.
    pub fn distrust_absence(&self) {
        self.state().marks.distrust_absence();
    }

    pub(super) fn is_dirty(&self, device: &Device) -> bool {
        self.state().marks.of(device).iter().any(|mark| !mark.clean)
    }

    /// Brings the marks up to date with the node, and with owners that are trusted to have cleaned up.
    pub(super) async fn review(&self, inventory: &Inventory, context: &ScanContext) {
        let classes = self.classes.get();
        let members = inventory.iter().filter(|(class, _)| classes.reset(class).is_some());
        let members =
            members.flat_map(|(class, all)| all.iter().map(|it| (class.clone(), it.clone())));
        let (members, known): (Vec<_>, _) = (members.collect(), self.state().marks.all());
        let all: Vec<_> = members
            .iter()
            .map(|it| it.1.clone())
            .chain(known.iter().map(|it| it.member.clone()))
            .collect();
        if all.is_empty() {
            return;
        }
        let read = move || {
            all.iter()
                .filter_map(|it| Some((key(it), devices::medium(it)?)))
                .collect::<BTreeMap<_, _>>()
        };
        let media = run_with_deadline(Kind::Scan, "media", read).await.ok();
        {
            let State { marks, tries } = &mut *self.state();
            for Mark { class, member, medium, .. } in known {
                let replaced =
                    media.as_ref().is_some_and(|media| media.get(&key(&member)) != Some(&medium));
                let running = tries.get(&key(&member)).is_some_and(|it| it.running.is_some());
                if (replaced || classes.reset(&class).is_none()) && !running {
                    marks.remove(&member);
                    tries.remove(&key(&member));
                }
            }
            for (class, member) in members {
                let medium = || {
                    media.as_ref().and_then(|it| it.get(&key(&member)).cloned()).unwrap_or_default()
                };
                let (medium, clean) = marks
                    .get(&member)
                    .map_or_else(|| (medium(), false), |it| (it.medium.clone(), it.clean));
                marks.put(Mark { class, member, medium, clean });
            }
        }
        for &(ref device, main) in &context.exited {
            let trusts =
                |reset: &Reset| reset.when.as_ref().is_some_and(|when| when.0 == When::Unclean);
            let mut marks = self.state().marks.of(device);
            marks.retain(|mark| !mark.clean && classes.reset(&mark.class).is_some_and(trusts));
            if !marks.is_empty()
                && run_with_deadline(Kind::Process, main.pid, move || exited_with_zero(main)).await
                    == Ok(true)
            {
                let State { marks: all, tries } = &mut *self.state();
                marks.retain(|mark| !tries.contains_key(&key(&mark.member)));
                marks.into_iter().for_each(|mark| all.put(Mark { clean: true, ..mark }));
            }
        }
    }

    /// How a reset of the device, or of a part of it, is going, if one is under way.
    pub(super) fn progress(&self, device: &Device) -> Option<DeviceState> {
        let state = self.state();
        state.marks.of(device).iter().find_map(|mark| {
            let tries = state.tries.get(&key(&mark.member))?;
            Some(match &tries.failed {
                _ if tries.running? < Instant::now() => DeviceState::Dirty(NotReset::Stuck),
                Some(failed) => DeviceState::Dirty(NotReset::Failed(failed.report.clone())),
                None => DeviceState::Resetting,
            })
        })
    }

    /// The finding for a device that nothing uses. With `act`, it starts the next reset that is due.
    pub(super) fn require(
        self: &Arc<Self>,
        device: &Device,
        context: &ScanContext,
        act: bool,
    ) -> DeviceState {
        if let Some(device_state) = self.progress(device) {
            return device_state;
        }
        let mut state = self.state();
        let Some(mark) = state.marks.of(device).into_iter().find(|mark| !mark.clean) else {
            return DeviceState::Clear;
        };
        let failed = state.tries.get(&key(&mark.member)).and_then(|tries| tries.failed.as_ref());
        let device_state = failed.map(|it| DeviceState::Dirty(NotReset::Failed(it.report.clone())));
        if context.live.iter().any(|held| held.conflicts_with(&mark.member)) {
            return DeviceState::Dirty(NotReset::PartHeld);
        }
        if context.passive {
            return DeviceState::Dirty(NotReset::GateDown);
        }
        if !act {
            return device_state.unwrap_or(DeviceState::Dirty(NotReset::NotRequested));
        }
        if let Some(reset) = self
            .classes
            .get()
            .reset(&mark.class)
            .filter(|_| failed.is_none_or(|it| it.at.elapsed() >= it.pause))
        {
            let (this, key, command, timeout) =
                (self.clone(), key(&mark.member), reset.command.0.clone(), reset.timeout());
            // If no thread can be had, it is still dirty and the next survey tries again.
            if std::thread::Builder::new()
                .name("reset".into())
                .spawn(move || this.attempt(mark, &command, timeout))
                .is_ok()
            {
                let tries = state.tries.entry(key).or_default();
                (tries.running, tries.used_meanwhile) =
                    (Some(Instant::now() + timeout + FIRST_PAUSE), false);
            }
        }
        device_state.unwrap_or(DeviceState::Resetting)
    }

    fn attempt(&self, mark: Mark, command: &[String], timeout: Duration) {
        let (key, began) = (key(&mark.member), Instant::now());
        let outcome = match devices::reachable(&mark.member) {
            Some(member) => reset_command::run(&self.cgroup.join(&key), command, &member, timeout),
            None => Err("no path leads to it".to_owned()),
        };
        self.conclude(mark, outcome, began);
    }

    fn conclude(&self, mark: Mark, outcome: Result<(), String>, began: Instant) {
        let (key, path) = (key(&mark.member), mark.member.path.clone());
        let State { marks, tries } = &mut *self.state();
        let Tries { failed: before, used_meanwhile, .. } = tries.remove(&key).unwrap_or_default();
        match outcome {
            Ok(()) if used_meanwhile => {
                info!("{path} was taken during its reset, and needs another")
            }
            Ok(()) => {
                info!("{path} was reset in {}", brief(began.elapsed()));
                marks.put(Mark { clean: true, ..mark });
            }
            Err(report) => {
                let pause = before.map_or(FIRST_PAUSE, |it| (it.pause * 2).min(LONGEST_PAUSE));
                error!("{path} is not reset: {report}; next try in {}", brief(pause));
                tries.insert(
                    key,
                    Tries {
                        failed: Some(Failed { report, pause, at: Instant::now() }),
                        ..Tries::default()
                    },
                );
            }
        }
        self.finished.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use resource_manager::{ClassName, DeviceKind, DeviceNode};

    use super::*;

    #[test]
    fn a_member_that_is_taken_during_its_reset_stays_dirty() {
        let dir = tempfile::tempdir().unwrap();
        let classes = Current::new(Classes::new(BTreeMap::new()));
        let resets = Resets::open(classes, dir.path(), "boot", dir.path().join("cgroup"));
        let member = devices::device(
            "/dev/null".into(),
            DeviceNode { kind: DeviceKind::Char, major: 1, minor: 3 },
        );
        let mark = Mark {
            class: ClassName("gpu".into()),
            member: member.clone(),
            medium: String::new(),
            clean: false,
        };
        resets.state().marks.put(mark.clone());
        for is_taken in [true, false] {
            resets.state().tries.insert(key(&member), Tries::default());
            if is_taken {
                resets.mark_dirty(&member);
            }
            resets.conclude(mark.clone(), Ok(()), Instant::now());
            assert_eq!(resets.is_dirty(&member), is_taken);
        }
    }
}
