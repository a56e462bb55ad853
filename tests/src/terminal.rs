//! An interactive shell on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command};

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};

use crate::{Node, holdover, until_true};

pub struct Terminal {
    master: PtyMaster,
    shell: Child,
    /// What it has shown since the last match.
    screen: String,
}

impl Terminal {
    /// A bash with job control, in which `$H` is holdover on this node.
    pub fn open(node: &Node) -> Self {
        let master =
            posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
                .unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname_r(&master).unwrap();
        let side = || {
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name).unwrap()
        };
        let mut shell = Command::new("setsid");
        shell.args(["--ctty", "env", "--default-signal", "bash", "--norc", "--noediting", "-i"]);
        shell.envs([("PS1", "prompt> "), ("HISTFILE", ""), ("LC_ALL", "C")]);
        shell.env("H", holdover()).env("HOLDOVER_SOCKET", node.path("socket"));
        let shell = shell.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let mut terminal = Self { master, shell, screen: String::new() };
        terminal.expect("prompt> ");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn foreground_group(&self) -> u32 {
        nix::unistd::tcgetpgrp(&self.master).unwrap().as_raw().cast_unsigned()
    }

    /// Waits for `text` to appear, and forgets the screen up to its end.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        until_true(&format!("the terminal shows {text:?}"), || {
            let mut bytes = [0; 4096];
            let len = self.master.read(&mut bytes).unwrap_or(0);
            self.screen.push_str(&String::from_utf8_lossy(&bytes[..len]));
            self.screen
                .find(text)
                .map(|at| self.screen.replace_range(..at + text.len(), ""))
                .is_some()
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the terminal\n{}", self.screen);
        }
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}
