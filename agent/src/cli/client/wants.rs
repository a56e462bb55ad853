//! The flags that `run` and `acquire` share, as a request.

use std::path::Path;

use holdover_api::v1::submit_request::Cpus;
use holdover_api::v1::{ClassCount, SubmitRequest};

use super::full_path;
use crate::cli::{DeviceArg, Wants};
use crate::util::failure::Failure;
use crate::util::units::millis;

impl Wants {
    pub fn request(&self) -> Result<SubmitRequest, Failure> {
        let count = self.cpus.map(|count| Cpus::CpuCount(count.get()));
        let mut request = SubmitRequest {
            cpus: count.or(self.cpuset.as_ref().map(|cpus| Cpus::CpuList(cpus.to_string()))),
            volumes: self.volume.iter().map(|path| full_path(path)).collect::<Result<_, _>>()?,
            wait_ms: self.wait_timeout().map(millis),
            policy: self.policy.join(","),
            ..SubmitRequest::default()
        };
        for device in &self.device {
            match device {
                DeviceArg::Path(path) => request.device_paths.push(full_path(path)?),
                DeviceArg::Name(name) => request.device_names.push(name.clone()),
                DeviceArg::Class(class, count) => {
                    request
                        .device_classes
                        .push(ClassCount { class: class.clone(), count: count.get() });
                }
            }
        }
        Ok(request)
    }

    /// Fails if a symbolic link has come to lead elsewhere since `asked` was made. The agent is given no links.
    pub fn confirm(&self, asked: &SubmitRequest) -> Result<(), Failure> {
        let devices = self.device.iter().filter_map(|device| match device {
            DeviceArg::Path(path) => Some(path),
            _ => None,
        });
        for (path, then) in
            self.volume.iter().zip(&asked.volumes).chain(devices.zip(&asked.device_paths))
        {
            // A path with no link in it has just been looked at by the agent.
            if std::path::absolute(path).is_ok_and(|full| full == Path::new(then)) {
                continue;
            }
            let now = full_path(path)?;
            if now != *then {
                return Err(Failure::refused(format!(
                    "{} led to {then}, and now leads to {now}; run the command again",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    pub fn is_nothing(&self) -> bool {
        self.cpus.is_none()
            && self.cpuset.is_none()
            && self.device.is_empty()
            && self.volume.is_empty()
    }
}
