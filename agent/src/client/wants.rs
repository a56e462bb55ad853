//! The flags that `run` and `acquire` share, as a request.

use super::full_path;
use crate::api::v1::submit_request::Cpus;
use crate::api::v1::{ClassCount, SubmitRequest};
use crate::cli::{DeviceArg, Wants};
use crate::failure::Failure;
use crate::units::millis;

impl Wants {
    pub fn request(&self) -> Result<SubmitRequest, Failure> {
        let count = self.cpus.map(|count| Cpus::CpuCount(count.get()));
        let mut request = SubmitRequest {
            cpus: count.or(self.cpuset.as_ref().map(|cpus| Cpus::CpuList(cpus.to_string()))),
            volumes: self.volume.iter().map(|path| full_path(path)).collect::<Result<_, _>>()?,
            wait_ms: self.patience().map(millis),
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

    pub fn is_nothing(&self) -> bool {
        self.cpus.is_none()
            && self.cpuset.is_none()
            && self.device.is_empty()
            && self.volume.is_empty()
    }
}
