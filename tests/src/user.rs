//! Real users other than root, and clients that do not behave.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::node::Reaped;
use crate::{
    Job, LoopDevice, Node, Outcome, Plan, Trace, beside, holdover, run, sh, until_true, workload,
};

/// The group of every [`User`]. A node's config has to name it.
pub const GROUP: u32 = 61000;

/// Somebody in [`GROUP`], on one node.
#[derive(Clone, Copy)]
pub struct User<'a> {
    pub uid: u32,
    node: &'a Node,
}

/// A `pest` that is at its work, until this is dropped.
pub struct Pest(Reaped);

impl Node {
    /// A node for [`GROUP`], whose class `gpu` is these disks, as `gpu0`, `gpu1`... in its directory.
    /// `config` may go on with that class's keys.
    pub fn with_gpus(disks: &[LoopDevice], config: &str) -> Self {
        let config = format!("group = {GROUP}\n[devices.gpu]\npaths = ['{{dir}}/gpu*']\n{config}");
        let mut node = Self::prepare(Plan { config, ..Plan::default() });
        for (index, disk) in disks.iter().enumerate() {
            sh(&format!(
                "mknod -m 666 {} b $(stat -c '0x%t 0x%T' {disk})",
                node.path(&format!("gpu{index}"))
            ));
        }
        node.start_agent();
        node
    }

    pub fn user(&self, uid: u32) -> User<'_> {
        User { uid, node: self }
    }

    /// A copy of a program, where every user can run it.
    pub fn reachable(&self, program: &Path) -> PathBuf {
        let copy = PathBuf::from(self.path("bin")).join(program.file_name().unwrap());
        if !copy.exists() {
            run(Command::new("install").arg("-D").arg(program).arg(&copy));
        }
        copy
    }
}

impl User<'_> {
    pub fn command(&self, args: &str) -> Command {
        self.node.command_as(self.uid, GROUP, args)
    }

    #[track_caller]
    pub fn holdover(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    /// A directory that only they can enter.
    pub fn home(&self) -> String {
        let home = self.node.directory(&format!("home-{}", self.uid));
        std::os::unix::fs::chown(&home, Some(self.uid), None).unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o700)).unwrap();
        home
    }

    /// As [`Node::submit`].
    pub fn submit(&self, label: &str, args: &str, behaviour: &str) -> Job {
        self.launch(self.command(&format!("run --name {label} {args} --")), label, behaviour)
    }

    /// The same with `--detach`. It has returned.
    #[track_caller]
    pub fn detach(&self, label: &str, args: &str, behaviour: &str) -> Job {
        let mut job = self.submit(label, &format!("--detach {args}"), behaviour);
        assert!(job.returned().success(), "{}", job.stderr());
        job
    }

    /// Detaches a line of shell, and gives the job's id.
    #[track_caller]
    pub fn detach_script(&self, args: &str, script: &str) -> String {
        let mut run = self.command(&format!("run --detach {args} -- sh -c"));
        Outcome::of(run.arg(script).current_dir(self.home())).ok().trim().to_owned()
    }

    /// [`Self::submit`] from within a cgroup.
    pub fn submit_from(&self, cgroup: &str, label: &str, args: &str, behaviour: &str) -> Job {
        let mut shell = self.shell_in(cgroup, &format!("exec $H run {args} -- \"$@\""));
        shell.arg("sh");
        self.launch(shell, label, behaviour)
    }

    /// Their shell in a cgroup, with `$H` for holdover.
    pub fn shell_in(&self, cgroup: &str, script: &str) -> Command {
        let mut shell = self.node.shell(&format!(
            "echo $$ >{cgroup}/cgroup.procs && exec setpriv --reuid {} --regid {GROUP} --clear-groups sh -c \"$0\" \"$@\"",
            self.uid
        ));
        shell
            .arg(script)
            .env("H", self.node.reachable(holdover()))
            .env("XDG_STATE_HOME", self.home());
        shell
    }

    fn launch(&self, launcher: Command, label: &str, behaviour: &str) -> Job {
        let trace = Trace(format!("{}/{label}", self.home()).into());
        Job::spawn_program(launcher, &self.node.reachable(&workload()), trace, behaviour)
    }

    fn pest_command(&self, words: &str) -> Command {
        let mut pest = Command::new(self.node.reachable(&beside("pest")));
        pest.arg(self.node.path("socket")).args(words.split(' ')).uid(self.uid).gid(GROUP);
        pest
    }

    /// What `pest` prints, for words with which it exits.
    #[track_caller]
    pub fn call(&self, words: &str) -> String {
        Outcome::of(&mut self.pest_command(words)).ok()
    }

    #[track_caller]
    pub fn pest(&self, words: &str) -> Pest {
        let said = self.node.path(&format!("pest {} {words}", self.uid));
        let child = self.pest_command(words).stdout(File::create(&said).unwrap()).spawn().unwrap();
        let mut pest = Pest(Reaped(child));
        until_true(&format!("pest {words} is ready"), || {
            pest.assert_alive();
            fs::read_to_string(&said).unwrap() == "ready\n"
        });
        pest
    }
}

impl Pest {
    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert_eq!(self.0.0.try_wait().unwrap(), None, "the pest has ended");
    }
}
