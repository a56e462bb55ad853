//! Resets devices between owners. A member with a reset command is dirty unless it is marked clean.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use resource_manager::{Device, DeviceState, ExitStatus, NotReset};
use tokio::sync::Notify;
use tracing::{error, info};

use super::marks::{Mark, Marks, key};
use super::reset_command::{self, ResetError};
use super::{Classes, Inventory, Purpose, ScanContext};
use crate::config::{Reset, When};
use crate::linux::devices;
use crate::linux::process::exit_status;
use crate::util::Current;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::units::brief;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The tries to reset one dirty member.
#[derive(Default)]
struct Tries {
    /// When the try under way will have outlived its kill.
    running: Option<Instant>,
    /// The member was taken while that try ran.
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
    pub fn open(classes: Current<Classes>, state: &Path, boot: &str, cgroup: PathBuf) -> Arc<Self> {
        reset_command::end_all(&cgroup);
        let state = State { marks: Marks::open(state, boot), tries: BTreeMap::new() };
        Arc::new(Self { classes, cgroup, state: state.into(), finished: Notify::new() })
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
        self.state().marks.store_as_dirty();
    }

    pub(super) fn is_dirty(&self, device: &Device) -> bool {
        self.state().marks.of(device).iter().any(|mark| !mark.clean)
    }

    /// Brings the marks up to date with the node, and with owners that are trusted to have cleaned up.
    pub(super) async fn update_marks(&self, inventory: &Inventory, context: &ScanContext) {
        let (classes, known) = (self.classes.get(), self.state().marks.all());
        let resettable = || inventory.iter().filter(|(class, _)| classes.reset(class).is_some());
        let mut all: Vec<_> = resettable().flat_map(|(_, members)| members.clone()).collect();
        all.extend(known.iter().map(|mark| mark.member.clone()));
        if all.is_empty() {
            return;
        }
        let medium = |member: Device| Some((key(&member), devices::medium(&member)?));
        let read = move || BTreeMap::from_iter(all.into_iter().filter_map(medium));
        let media = run_with_deadline(Kind::Scan, "media", read).await.ok();
        {
            let State { marks, tries } = &mut *self.state();
            for Mark { class, member, medium, .. } in known {
                let key = key(&member);
                let is_replaced = media.as_ref().is_some_and(|now| now.get(&key) != Some(&medium));
                let is_running = tries.get(&key).is_some_and(|tries| tries.running.is_some());
                if (is_replaced || classes.reset(&class).is_none()) && !is_running {
                    marks.remove(&member);
                    tries.remove(&key);
                }
            }
            let media = media.unwrap_or_default();
            for (class, members) in resettable() {
                for member in members.iter().cloned() {
                    let (medium, clean) = match marks.get(&member) {
                        Some(mark) => (mark.medium.clone(), mark.clean),
                        None => (media.get(&key(&member)).cloned().unwrap_or_default(), false),
                    };
                    marks.put(Mark { class: class.clone(), member, medium, clean });
                }
            }
        }
        let trusts = |reset: &Reset| reset.when == Some(When::Unclean);
        for &(ref device, main) in &context.exited {
            let mut dirty = self.state().marks.of(device);
            dirty.retain(|mark| !mark.clean && classes.reset(&mark.class).is_some_and(trusts));
            let exited = run_with_deadline(Kind::Process, main.pid, move || exit_status(main));
            if !dirty.is_empty() && exited.await == Ok(Some(ExitStatus::Code(0))) {
                let State { marks, tries } = &mut *self.state();
                dirty.retain(|mark| !tries.contains_key(&key(&mark.member)));
                dirty.into_iter().for_each(|mark| marks.put(Mark { clean: true, ..mark }));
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

    /// The state of a device that nothing uses. To allocate, it starts the next reset that is due.
    pub(super) fn ensure_clean(
        self: &Arc<Self>,
        device: &Device,
        context: &ScanContext,
        purpose: Purpose,
    ) -> DeviceState {
        if let Some(progress) = self.progress(device) {
            return progress;
        }
        let State { marks, tries } = &mut *self.state();
        let Some(mark) = marks.of(device).into_iter().find(|mark| !mark.clean) else {
            return DeviceState::Clear;
        };
        if context.live.iter().any(|held| held.conflicts_with(&mark.member)) {
            return DeviceState::Dirty(NotReset::PartHeld);
        }
        if context.passive {
            return DeviceState::Dirty(NotReset::GateDown);
        }
        let key = key(&mark.member);
        let failed = tries.get(&key).and_then(|tries| tries.failed.as_ref());
        let failure = failed.map(|failed| NotReset::Failed(failed.report.clone()));
        if purpose == Purpose::Inspect {
            return DeviceState::Dirty(failure.unwrap_or(NotReset::NotRequested));
        }
        if failed.is_none_or(|failed| failed.at.elapsed() >= failed.pause)
            && let Some(reset) = self.classes.get().reset(&mark.class)
        {
            let (this, command, timeout) = (self.clone(), reset.command.0.clone(), reset.timeout());
            let cgroup = self.cgroup.join(&key);
            let attempt = move || {
                let began = Instant::now();
                let outcome = reset_command::run(&cgroup, &command, &mark.member, timeout);
                this.conclude(mark, outcome, began);
            };
            // If no thread can be had, the member is still dirty and the next scan tries again.
            if std::thread::Builder::new().name("reset".into()).spawn(attempt).is_ok() {
                let tries = tries.entry(key).or_default();
                tries.running = Some(Instant::now() + timeout + FIRST_PAUSE);
                tries.used_meanwhile = false;
            }
        }
        failure.map_or(DeviceState::Resetting, DeviceState::Dirty)
    }

    fn conclude(&self, mark: Mark, outcome: Result<(), ResetError>, began: Instant) {
        let (key, path) = (key(&mark.member), mark.member.path.clone());
        let State { marks, tries } = &mut *self.state();
        let Tries { failed, used_meanwhile, .. } = tries.remove(&key).unwrap_or_default();
        match outcome {
            Ok(()) if used_meanwhile => {
                info!("{path} was taken during its reset, and needs another")
            }
            Ok(()) => {
                info!("{path} was reset in {}", brief(began.elapsed()));
                marks.put(Mark { clean: true, ..mark });
            }
            Err(error) => {
                let pause = failed.map_or(FIRST_PAUSE, |last| (last.pause * 2).min(LONGEST_PAUSE));
                error!("{path} is not reset: {error}; next try in {}", brief(pause));
                let failed = Some(Failed { report: error.to_string(), pause, at: Instant::now() });
                tries.insert(key, Tries { failed, ..Tries::default() });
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
