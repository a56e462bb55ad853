//! `doctor --bundle`: what a bug report needs, in one archive, with no command line or environment.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use holdover_api::Client;
use holdover_api::v1::{EventsRequest, StatusResponse};
use serde::Serialize;
use serde_json::Value;

use super::{PACKAGED_CONFIG, Report};
use crate::cli::timeline;
use crate::linux::{self, wall_micros};
use crate::util::failure::{Failure, refuse};
use crate::util::text::{printable_json, reason};

/// Not `/proc/cmdline`, nor the mounts that are not the kernel's own: either can have a password.
const KERNEL_FILES: [&str; 7] = [
    "/proc/version",
    "/proc/uptime",
    "/proc/loadavg",
    "/proc/cgroups",
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/cpu/isolated",
    "/etc/os-release",
];

/// A part that cannot be had is replaced by the reason: a bundle matters most when the agent is down.
pub async fn write(client: &Client, path: &Path, report: &Report) -> Result<(), Failure> {
    let failed = |error: io::Error| {
        let (path, cause) = (path.display(), reason(&error));
        Failure::refused(format!("cannot write {path}: {cause}; choose another --bundle"))
    };
    // Root is often in a directory where others can leave a link.
    let file =
        File::options().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
    let status = client.status().await.map(without_commands).map_err(Failure::from);
    let config_path =
        status.as_ref().map_or(Some(PACKAGED_CONFIG.to_owned()), |status| status.config.clone());
    let parts = [
        ("doctor.json", json(report)),
        ("status.json", status.and_then(|status| json(&status))),
        ("events.jsonl", events(client).await),
        ("timeline.html", timeline::data(client, None).await.map(|data| timeline::page(&data))),
        ("config.json", config(config_path)),
        ("kernel.txt", Ok(kernel_facts())),
        ("journal.txt", journal()),
    ];
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    let add = |(name, text): (&str, Result<String, Failure>)| {
        let (name, text) = match text {
            Ok(text) => (name.to_owned(), text),
            Err(failure) => (format!("{name}.missing"), failure.message + "\n"),
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(wall_micros() / 1_000_000);
        archive.append_data(&mut header, format!("holdover-bundle/{name}"), text.as_bytes())
    };
    let written = parts.into_iter().try_for_each(add).and_then(|()| archive.into_inner()?.finish());
    written.map(drop).inspect_err(|_| drop(std::fs::remove_file(path))).map_err(failed)
}

fn json(value: &impl Serialize) -> Result<String, Failure> {
    Ok(printable_json(&serde_json::to_string(value)?) + "\n")
}

fn without_commands(mut status: StatusResponse) -> StatusResponse {
    status.holds.iter_mut().for_each(|hold| hold.command.clear());
    status
}

async fn events(client: &Client) -> Result<String, Failure> {
    let request = EventsRequest { follow: false, all: true, only_new: false };
    let (mut events, mut text) =
        (client.call(async |api| api.events(request).await).await?, String::new());
    while let Some(event) = events.message().await.map_err(|status| client.error(&status))? {
        text += &json(&event)?;
    }
    Ok(text)
}

/// Its values, without its comments, and without the arguments of its reset commands.
fn config(path: Option<String>) -> Result<String, Failure> {
    fn redact(value: &mut Value) {
        for (key, value) in value.as_object_mut().into_iter().flatten() {
            match key.eq_ignore_ascii_case("command") && !value.is_object() {
                true => *value = "(left out)".into(),
                false => redact(value),
            }
        }
    }
    let path = path.ok_or_else(|| Failure::refused("the agent has no config"))?;
    let text = linux::read(&path)?;
    // The parser's own message would quote the line.
    let parsed = toml::from_str(text.trim_start_matches('\u{feff}'));
    let mut config =
        parsed.map_err(|error| Failure::refused(format!("{path}: {}", error.message())))?;
    redact(&mut config);
    json(&config)
}

fn kernel_facts() -> String {
    let mounts = linux::read("/proc/self/mounts").unwrap_or_default();
    let is_kernels =
        |line: &&str| matches!(line.split(' ').nth(2), Some("cgroup" | "cgroup2" | "bpf"));
    let mounts = mounts.lines().filter(is_kernels).collect::<Vec<_>>().join("\n");
    let files = KERNEL_FILES
        .map(|path| (path, linux::read(path).unwrap_or_else(|error| error.to_string())));
    let others = [("mounts", mounts), ("holdover", env!("CARGO_PKG_VERSION").to_owned())];
    files.into_iter().chain(others).map(|(name, text)| format!("# {name}\n{text}\n\n")).collect()
}

/// Only what the agent wrote: systemd's own messages about a unit can have its command line.
fn journal() -> Result<String, Failure> {
    let args = "--no-pager --quiet --output=short-iso --lines=5000 _SYSTEMD_UNIT=holdover.service";
    let output = Command::new("journalctl").args(args.split(' ')).output();
    let output = output.map_err(|error| Failure::cannot("run journalctl", reason(&error)))?;
    if output.stdout.is_empty() {
        refuse!("the journal has nothing of holdover.service; add the agent's log yourself");
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
