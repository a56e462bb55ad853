//! The Prolog, the Epilog and the rest, under Debian's Slurm. Two loop devices are its GPUs.

use std::process::Command;
use std::time::Duration;

use holdover_tests::{
    Job, Outcome, Signal, Trace, is_alive, now, overlap, send, sh, until, until_true,
};

use crate::machine::{Machine, await_phase, command_as, holds, try_sh};

const GPU: &str = "/dev/loop6";
const SETTINGS: &str = "/etc/holdover/slurm.sh";

fn cluster() -> Machine {
    let mut machine = Machine::new();
    // The probes then follow both GPUs, whichever test is the first to open one.
    sh(&format!("holdover run --device {GPU} --device /dev/loop7 -- true"));
    machine.change(
        "batch-node slurm",
        "scancel --user bob; batch-node no-slurm; rm -rf /run/holdover/slurm/drains",
    );
    machine
}

/// A batch job of bob's, who is not in holdover's group.
struct Batch {
    id: String,
    hold: String,
    trace: Trace,
}

fn sbatch(machine: &Machine, label: &str, gpus: u32, behaviour: &str) -> Batch {
    let mut sbatch = command_as(
        "bob",
        &format!("sbatch --parsable --output /dev/null --gres gpu:{gpus} --wrap"),
    );
    let id =
        Outcome::of(sbatch.arg(format!("exec workload {} slow {behaviour}", machine.path(label))))
            .ok();
    let id = id.trim().to_owned();
    Batch { hold: format!("slurm-{id}"), id, trace: machine.trace(label) }
}

impl Batch {
    /// Waits until it gives `reason` for waiting, and fails at once if it starts instead.
    #[track_caller]
    fn assert_waits(&self, reason: &str) {
        until_true(&format!("job {} waits, saying {reason:?}", self.id), || {
            assert!(self.trace.start().is_none(), "it started, and should wait for {reason:?}");
            let obstacles =
                |hold: &serde_json::Value| hold["obstacles"].to_string().contains(reason);
            holds().iter().any(|hold| hold["name"] == self.hold && obstacles(hold))
        });
    }

    #[track_caller]
    fn await_state(&self, state: &str) {
        let shown = format!("squeue --noheader --states all --jobs {} --format %T", self.id);
        until_true(&format!("job {} is {state}", self.id), || sh(&shown) == state);
    }

    #[track_caller]
    fn await_log(&self, text: &str) {
        await_log(&format!("job {}: {text}", self.id));
    }
}

#[track_caller]
fn await_log(text: &str) {
    let log = "journalctl --identifier holdover-slurm --since \"$(systemctl show --value -p ActiveEnterTimestamp slurmctld)\"";
    until_true(&format!("the log has {text:?}"), || sh(log).contains(text));
}

/// Its state, and its reason.
fn node() -> String {
    sh("sinfo --noheader --format '%T: %E'")
}

#[track_caller]
fn await_node(state: &str) {
    until_true(&format!("the node is {state}"), || node().starts_with(state));
}

fn assert_never_drained() {
    await_node("idle");
    assert_eq!(sh("grep -ci drain /var/log/slurm/slurmctld.log || true"), "0");
}

/// A process of root's login.
fn stranger(machine: &Machine, behaviour: &str) -> Job {
    let mut login = Command::new("sh");
    login.args(["-c", "echo 0 >/proc/self/loginuid && exec \"$@\"", "sh"]);
    let job = Job::spawn(login, machine.trace("stranger"), &format!("slow {behaviour}"));
    job.started();
    job
}

#[test]
fn a_job_leaks_its_gpu_to_a_process_outside_and_the_next_waits_for_that() {
    let machine = cluster();
    // It is in the tests' own service, which excuses no file of a job's.
    let daemon = Job::spawn(Command::new("env"), machine.trace("daemon"), "slow mailbox=open");
    daemon.started();
    sh(&format!("chmod 777 {}", machine.path("mailbox")));
    let a = sbatch(&machine, "a", 1, &format!("send={GPU}"));
    a.trace.started();
    let hold = await_phase(&a.hold, "running");
    assert_eq!(hold["devices"], serde_json::json!([GPU]));
    let own = sh(&format!("cut -d: -f3 /proc/{}/cgroup", a.trace.started().pid));
    assert!(
        own.starts_with(&format!("{}/step_batch/", hold["cgroup"].as_str().unwrap())),
        "{own} {hold}"
    );
    a.trace.finish();
    a.await_state("COMPLETED");

    let b = sbatch(&machine, "b", 1, &format!("open={GPU}"));
    b.assert_waits(&format!("{GPU} is open in pid {}", daemon.started().pid));
    // The other GPU is in nobody's way.
    sbatch(&machine, "c", 1, "brief open=/dev/loop7").await_state("COMPLETED");
    assert!(b.trace.start().is_none());
    daemon.finish();
    assert_eq!(overlap(&daemon, &b.trace), Duration::ZERO);
    b.trace.finish();
    b.await_state("COMPLETED");
    assert_never_drained();
}

/// Leaves a cancelled job in D state, and the node drained for it.
fn jam(machine: &Machine, label: &str, meanwhile: &str) -> Batch {
    let job = sbatch(machine, label, 1, &format!("open={GPU} jam=/mnt/{label}"));
    let pid = job.trace.started().pid;
    sh("fsfreeze --freeze /mnt");
    until_true("it is stuck", || sh(&format!("cat /proc/{pid}/task/*/stat")).contains(") D "));
    sh(&format!("{meanwhile}\nscancel {}", job.id));
    await_node("drained: Kill task failed");
    job
}

#[test]
fn a_job_in_d_state_drains_the_node_which_comes_back_by_itself_but_not_from_an_operators_drain() {
    let mut machine = cluster();
    machine.change(
        "mke2fs -qFt ext4 /dev/vdb; mount /dev/vdb /mnt; chmod 777 /mnt",
        "fsfreeze --unfreeze /mnt; umount -l /mnt",
    );
    machine.change(
        "systemctl enable --now holdover-slurm-resume.path",
        "systemctl disable --quiet --now holdover-slurm-resume.path",
    );
    let a = jam(&machine, "a", "");
    let (pid, report) =
        (a.trace.started().pid, sh(&format!("cat /var/log/holdover/unkillable-{}.txt", a.id)));
    assert!(
        report.contains(&format!("pid {pid} (workload)")) && report.contains("state D at "),
        "{report}"
    );
    await_phase(&a.hold, "draining");
    let b = sbatch(&machine, "b", 2, "brief");
    assert_eq!(sh("systemctl is-active holdover-slurm-resume.service"), "active");
    assert!(node().starts_with("drained") && b.trace.start().is_none());
    let thawed = now();
    sh("fsfreeze --unfreeze /mnt");
    assert!(b.trace.started().first > thawed);
    b.await_state("COMPLETED");
    await_log("the node is resumed");

    // Slurm writes over the operator's reason.
    let c = jam(&machine, "c", "scontrol update NodeName=node State=DRAIN Reason=maintenance");
    sh("fsfreeze --unfreeze /mnt");
    c.trace.await_end();
    await_log("the node stays drained: the node was drained already: maintenance");
    assert!(node().starts_with("drained"));
}

#[test]
fn a_wait_is_bounded_and_neither_it_nor_an_absent_agent_drains_the_node() {
    let mut machine = cluster();
    let daemon = stranger(&machine, &format!("open={GPU}"));
    let cancelled = sbatch(&machine, "cancelled", 2, "");
    cancelled.assert_waits("is open in pid");
    sh(&format!("scancel {}", cancelled.id));
    cancelled.await_state("CANCELLED");

    // As an editor on Windows saves it.
    machine.change(
        &format!("cp {SETTINGS} /tmp; printf '\\357\\273\\277WAIT=1\\r\\n' >{SETTINGS}"),
        &format!("mv /tmp/slurm.sh {SETTINGS}"),
    );
    let requeued = sbatch(&machine, "requeued", 2, "");
    requeued.await_log("is requeued");
    requeued.await_state("PENDING");
    sh(&format!("scancel {}; echo ON_TIMEOUT=run >>{SETTINGS}", requeued.id));
    let run = sbatch(&machine, "run", 2, "brief");
    run.await_state("COMPLETED");
    run.await_log("is let through, unguarded");
    assert!(requeued.trace.start().is_none() && cancelled.trace.start().is_none());
    daemon.finish();

    machine.change(&format!("echo 'exit 3' >{SETTINGS}"), "");
    sbatch(&machine, "mistaken", 1, "brief").await_state("COMPLETED");
    machine.change(&format!(": >{SETTINGS}; systemctl stop holdover"), "systemctl start holdover");
    let alone = sbatch(&machine, "alone", 1, "brief");
    alone.await_state("COMPLETED");
    alone.await_log("runs unguarded: holdover: no agent is listening");
    assert_never_drained();
}

#[test]
fn a_hold_whose_epilog_never_ran_is_released() {
    let mut machine = cluster();
    let refused = try_sh("dpkg --remove holdover");
    assert!(refused.stderr.contains("Slurm drains a node whose Prolog is missing"), "{refused:?}");
    sh("sed -i /^Epilog/d /etc/slurm/slurm.conf; scontrol reconfigure");
    let a = sbatch(&machine, "a", 2, "");
    let id = await_phase(&a.hold, "running")["id"].clone();
    let pid = a.trace.started().pid;
    send(pid, Signal::SIGKILL);
    let released = until("it is released", || {
        let events = sh("holdover events -o json");
        let mut events =
            events.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        events.find(|event| event["id"] == id && event["kind"] == "released")
    });
    assert!(released["cause"] == "orphaned" && !is_alive(pid), "{released}");

    // One that never had a cgroup either, as when slurmd dies right after the Prolog.
    machine.change(
        &format!("holdover acquire slurm-9999 --device {GPU}"),
        "holdover release slurm-9999",
    );
    let b = sbatch(&machine, "b", 2, "brief");
    b.await_state("COMPLETED");
    b.await_log("released the hold of job 9999");
    assert_never_drained();
}

/// Restarts Slurm after `change`, which is run in its config directory.
fn reconfigure(change: &str) {
    sh(&format!(
        "systemctl stop slurmd slurmctld; cd /etc/slurm; {change}; systemctl start slurmctld slurmd"
    ));
    await_node("idle");
}

#[test]
fn each_way_of_writing_gres_conf_holds_the_gpu_that_the_job_has() {
    let machine = cluster();
    for (round, (lines, expected)) in [
        ("File=/dev/loop[6-7]", ["/dev/loop6", "/dev/loop7"]),
        ("File=/dev/loop7,/dev/loop6", ["/dev/loop7", "/dev/loop6"]),
        (
            "MultipleFiles=/dev/loop[6,8]\nName=gpu File=/dev/loop7",
            ["/dev/loop6,/dev/loop8", "/dev/loop7"],
        ),
    ]
    .into_iter()
    .enumerate()
    {
        reconfigure(&format!(
            "echo 'Name=gpu {lines}' >gres.conf; grep -q SlurmdDebug slurm.conf || echo SlurmdDebug=error >>slurm.conf"
        ));
        // Slurm lets a job open only the GPU that it has given it.
        let jobs = [0, 1].map(|index| {
            let own = expected[index].split(',').next().unwrap();
            let job = sbatch(&machine, &format!("job{round}{index}"), 1, &format!("open={own}"));
            job.trace.started();
            let held = await_phase(&job.hold, "running")["devices"].clone();
            assert_eq!(
                held,
                serde_json::json!(Vec::from_iter(expected[index].split(','))),
                "{lines}"
            );
            job
        });
        jobs.iter().for_each(|job| job.trace.finish());
        jobs.iter().for_each(|job| job.await_state("COMPLETED"));
    }
}

#[test]
fn a_wait_that_runs_out_turns_away_that_job_alone() {
    let mut machine = cluster();
    machine.change(
        &format!("cp {SETTINGS} /tmp; echo WAIT=1 >{SETTINGS}"),
        &format!("mv /tmp/slurm.sh {SETTINGS}"),
    );
    let _daemon = stranger(&machine, "open=/dev/loop7");
    let submit = |flags: &str, label: &str| {
        let mut sbatch =
            command_as("bob", &format!("sbatch --parsable --output /dev/null {flags} --wrap"));
        let script =
            format!("exec workload {}$SLURM_ARRAY_TASK_ID slow count", machine.path(label));
        Outcome::of(sbatch.arg(script)).ok().trim().to_owned()
    };
    // The last task has the array's own id.
    let array = submit("--array 0-1 --gres gpu:1", "task");
    await_log(&format!("job {array}: is requeued"));
    let sibling = machine.trace("task0");
    sibling.assert_running();
    assert_eq!((sibling.runs(), machine.trace("task1").runs()), (1, 0));
    sh(&format!("scancel {array}_1"));

    let mut srun = command_as("bob", "srun --gres gpu:1 workload");
    let ran = Outcome::of(srun.args([&machine.path("srun"), "brief"]));
    assert!(!ran.status.success() && ran.stderr.contains("/dev/loop7 is open in pid"), "{ran:?}");
    assert!(machine.trace("srun").start().is_none());
    sibling.finish();
    assert_never_drained();
}

#[test]
fn a_heterogeneous_job_whose_parts_all_time_out_is_requeued_and_not_lost() {
    let mut machine = cluster();
    // The two nodes have one agent, so neither may take the other's hold for a leftover.
    machine.change(
        &format!(
            "cp {SETTINGS} /tmp; echo 'WAIT=1; node_name() {{ echo node,second; }}' >{SETTINGS}"
        ),
        &format!("mv /tmp/slurm.sh {SETTINGS}"),
    );
    // Only the backfill scheduler starts such jobs, and each part on a node of its own.
    machine.change("batch-node second-slurmd", "systemctl stop second-slurmd");
    let _daemon = stranger(&machine, &format!("open={GPU} open=/dev/loop7"));
    let mut sbatch = command_as("bob", "sbatch --parsable --output /dev/null --wrap");
    sbatch.arg(format!("exec workload {} brief", machine.path("whole")));
    let id = Outcome::of(sbatch.args("--gres gpu:1 : --gres gpu:1".split(' '))).ok();
    let leader: u32 = id.trim().parse().unwrap();
    (leader..=leader + 1).for_each(|part| await_log(&format!("job {part}: is requeued")));
    until_true("both are pending", || sh("squeue --noheader --format %T") == "PENDING\nPENDING");
    assert!(machine.trace("whole").start().is_none());
    assert_never_drained();
}

#[test]
fn a_neighbours_step_daemon_is_in_nobodys_way() {
    let machine = cluster();
    reconfigure("echo ConstrainDevices=no >cgroup.conf");
    let neighbour = sbatch(&machine, "neighbour", 1, "");
    let own = sh(&format!("cut -d: -f3 /proc/{}/cgroup", neighbour.trace.started().pid));
    await_phase(&neighbour.hold, "running");
    // With NVML, slurmstepd has every GPU open. This stands in for it, in its cgroup.
    let step = own.split("/user").next().unwrap();
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("echo $$ >/sys/fs/cgroup{step}/slurm/cgroup.procs && exec \"$@\""),
        "sh",
    ]);
    let daemon = Job::spawn(shell, machine.trace("daemon"), "slow open=/dev/loop7");
    daemon.started();
    let next = sbatch(&machine, "next", 1, "");
    next.trace.started();
    assert_eq!(await_phase(&next.hold, "running")["devices"], serde_json::json!(["/dev/loop7"]));
    daemon.finish();
}

#[test]
#[ignore = "a benchmark: make bench-vm runs it"]
fn handover_beside_slurm() {
    let machine = cluster();
    // With the scripts, Slurm would be slower than it need be.
    sh("sed -i '/^Prolog/d; /^Epilog/d' /etc/slurm/slurm.conf; scontrol reconfigure");
    let hand_over = |round: u64, holder: &Trace, next: &Trace| {
        let pid = holder.started().pid;
        // The exits are spread over the period of Slurm's scheduler.
        std::thread::sleep(Duration::from_millis(2000 + 1000 * round / 7));
        send(pid, Signal::SIGUSR1);
        std::thread::sleep(Duration::from_secs(1));
        (next.started().first - holder.last()) as f64 / 1e6
    };
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..7 {
        let holder = sbatch(&machine, &format!("a{round}"), 2, "").trace;
        times[0].push(hand_over(
            round,
            &holder,
            &sbatch(&machine, &format!("b{round}"), 2, "brief").trace,
        ));
        let holder = machine.submit(&format!("c{round}"), "--cpuset 4", "");
        holder.started();
        times[1].push(hand_over(
            round,
            &holder,
            &machine.submit(&format!("d{round}"), "--cpuset 4", "brief"),
        ));
    }
    let [slurm, ours] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    println!(
        "\nmedian handover: Slurm {slurm:.0} ms, holdover {ours:.1} ms, {:.3} x",
        ours / slurm
    );
}
