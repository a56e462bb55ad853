//! What happened in a schedule, kept only while one that has failed is replayed.

use std::cell::RefCell;

thread_local! {
    pub static LINES: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

macro_rules! trace {
    ($($format:tt)*) => {
        crate::trace::LINES.with_borrow_mut(|lines| {
            if let Some(lines) = lines {
                lines.push(format!($($format)*));
            }
        })
    };
}

/// Runs `act`, and returns what it traced.
pub fn capture(act: impl FnOnce()) -> Vec<String> {
    LINES.set(Some(Vec::new()));
    act();
    LINES.take().unwrap()
}

/// A grant on one short line.
pub fn brief(grant: &resource_manager::Grant) -> String {
    let cpus = (!grant.cpus.is_empty()).then(|| format!("CPUs {}", grant.cpus));
    let devices = grant.devices.iter().map(|device| device.path.clone());
    let volumes = grant.volumes.iter().map(|volume| volume.path.clone());
    let memory = grant.memory.iter().map(|(_, bytes)| format!("memory {bytes}"));
    let ports = grant.ports.iter().map(ToString::to_string);
    let all = cpus.into_iter().chain(devices).chain(volumes).chain(memory).chain(ports);
    format!("[{}]", Vec::from_iter(all).join(", "))
}
