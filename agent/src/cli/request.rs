//! Turns the flags that `run` and `acquire` share into a request.

use std::path::{Path, absolute};
use std::time::Duration;

use holdover_api::v1::submit_request::Cpus;
use holdover_api::v1::{ClassCount, SubmitRequest};

use super::values::DeviceArg;
use super::{Failure, ResourceArgs, Result};
use crate::linux::discovery::Builtin;
use crate::util::text::reason;
use crate::util::units::millis;

impl ResourceArgs {
    pub fn request(&self) -> Result<SubmitRequest> {
        let count = self.cpus.map(|count| Cpus::CpuCount(count.get()));
        let mut request = SubmitRequest {
            cpus: count.or(self.cpuset.as_ref().map(|cpus| Cpus::CpuList(cpus.to_string()))),
            volumes: self.volume.iter().map(|path| canonical(path)).collect::<Result<_, _>>()?,
            wait_ms: self.wait_timeout().map(millis),
            policy: self.policy.join(","),
            ..SubmitRequest::default()
        };
        let gpus = self
            .gpus
            .map(|count| ClassCount { class: Builtin::Gpu.name().to_owned(), count: count.get() });
        request.device_classes.extend(gpus);
        for device in &self.device {
            match device {
                DeviceArg::Path(path) => request.device_paths.push(canonical(path)?),
                DeviceArg::Name(name) => request.device_names.push(name.clone()),
                DeviceArg::Class(class) => request.device_classes.push(class.clone()),
            }
        }
        Ok(request)
    }

    /// Fails if a symbolic link has changed since `request` was made. The agent sees only its target.
    pub fn check_links(&self, request: &SubmitRequest) -> Result {
        let devices = self.device.iter().filter_map(|device| match device {
            DeviceArg::Path(path) => Some(path),
            _ => None,
        });
        let targets = request.volumes.iter().chain(&request.device_paths);
        for (path, before) in self.volume.iter().chain(devices).zip(targets) {
            // The agent has just checked a path that has no link in it.
            if absolute(path).is_ok_and(|full| full == Path::new(before)) {
                continue;
            }
            let now = canonical(path)?;
            if now != *before {
                let change = format!("{} led to {before}, and now leads to {now}", path.display());
                return Err(Failure::refused(format!("{change}; run the command again")));
            }
        }
        Ok(())
    }

    /// `None` is no limit.
    pub fn wait_timeout(&self) -> Option<Duration> {
        self.wait.or(self.no_wait.then_some(Duration::ZERO))
    }

    pub fn is_empty(&self) -> bool {
        let Self { cpus, cpuset, gpus, device, volume, .. } = self;
        cpus.is_none()
            && gpus.is_none()
            && cpuset.is_none()
            && device.is_empty()
            && volume.is_empty()
    }
}

/// A path as the agent takes it: absolute, with no symbolic links, in UTF-8.
pub fn canonical(path: &Path) -> Result<String> {
    let shown = path.display();
    let full = path.canonicalize().map_err(|error| {
        Failure::refused(format!("cannot reach {shown}: {}; check the path", reason(&error)))
    })?;
    let text = full.into_os_string().into_string();
    text.map_err(|_| Failure::refused(format!("the path {shown} is not UTF-8; rename it")))
}
