//! `run` is as transparent as `env`.

use std::os::unix::process::ExitStatusExt;

use holdover_tests::{Node, Signal, Terminal, send, state, until_true, workload};

#[test]
fn the_job_has_the_state_that_env_would_give_it() {
    let node = Node::start();
    let look = "grep -E '^(Sig(Blk|Ign)|Umask|Uid|Gid)' /proc/self/status";
    for setup in ["env", "nohup", "env --ignore-signal=PIPE,CHLD --block-signal=USR1"] {
        for command in
            [look, "ls /proc/self/fd", "printenv GREETING PWD", "printf [%s] '' 'a b' -- -o"]
        {
            let with = |launcher| {
                node.bash(&format!(
                    "umask 027; GREETING=$'\\ta b' {setup} {launcher} {command} 9</dev/null"
                ))
                .ok()
            };
            assert_eq!(with("$H run --"), with("env"), "{setup} {command}");
        }
    }
}

#[test]
fn the_job_is_told_what_it_has() {
    let node = Node::start();
    let told =
        node.bash("HOLDOVER_CPUS=stale $H run --cpus 1 printenv HOLDOVER_CPUS HOLDOVER_DEVICES");
    assert_eq!(told.ok(), format!("{}\n\n", node.cpu));
}

#[test]
fn pipes_flow_and_break() {
    let node = Node::start();
    let piped = node.bash("yes | $H run -- tr y n | head -2; echo ${PIPESTATUS[@]}");
    assert_eq!((&*piped.stdout, piped.complaints()), ("n\nn\n141 141 0\n", vec![]));
    // The reader sees the end when the job closes its output, not when it exits.
    node.bash(
        "mkfifo done; $H run -- sh -c 'exec >&-; cat done >/dev/null' | { cat; echo >done; }",
    )
    .ok();
}

#[test]
fn exit_status_and_death_by_signal_pass_through() {
    let node = Node::start();
    let run =
        |script: &str| holdover_tests::Outcome::of(node.command("run -- sh -c").arg(script)).status;
    assert_eq!(run("exit 42").code(), Some(42));
    for signal in [libc::SIGKILL, libc::SIGSEGV, libc::SIGPIPE, libc::SIGRTMIN() + 2] {
        assert_eq!(run(&format!("ulimit -c 0; kill -{signal} $$")).signal(), Some(signal));
    }
    node.holdover("run -- no-such-program").assert_fails(127, "no-such-program");
    node.holdover("run -- /etc/passwd").assert_fails(126, "Permission denied");
    node.assert_nothing_left();
}

#[test]
fn signals_to_run_reach_the_job_once() {
    let node = Node::start();
    let mut job = node.running("job", "", "stubborn");
    for signal in [Signal::SIGHUP, Signal::SIGTERM, Signal::SIGUSR2] {
        send(job.launcher(), signal);
        job.await_signal(signal);
    }
    send(job.launcher(), Signal::SIGUSR1);
    assert!(job.returned().success());
    assert_eq!(job.signals(), ["SIGHUP", "SIGTERM", "SIGUSR2"]);
}

#[test]
fn the_job_has_the_terminal() {
    let node = Node::start();
    let mut terminal = Terminal::open(&node);
    terminal.press(
        "$H run -- sh -c 'test -t 0 -a -t 1 && read word </dev/tty && echo got-$word'\nhello\n",
    );
    terminal.expect("got-hello");
}

#[test]
fn ctrl_c_reaches_the_job_once_and_ends_a_wait() {
    let node = Node::start();
    let (mut terminal, job) = (Terminal::open(&node), node.trace("job"));
    terminal.press(&format!("$H run -- {} {} stubborn\n", workload().display(), job.0.display()));
    job.started();
    terminal.press("\x03");
    job.await_signal(Signal::SIGINT);
    job.finish();
    terminal.expect("prompt> ");
    assert_eq!(job.signals(), ["SIGINT"]);

    let holder = node.running("holder", "--cpus 1", "");
    terminal.press("$H run --cpus 1 -- true\n");
    terminal.expect("waiting: holder");
    terminal.press("\x03");
    terminal.expect("prompt> ");
    terminal.press("echo status-$?\n");
    terminal.expect("status-130");
    holder.finish();
    node.assert_nothing_left();
}

#[test]
fn ctrl_z_stops_the_job_and_fg_resumes_it() {
    let node = Node::start();
    let (mut terminal, job) = (Terminal::open(&node), node.trace("job"));
    terminal.press(&format!(
        "$H run --name job --cpus 1 -- {} {}\n",
        workload().display(),
        job.0.display()
    ));
    let pid = job.started().pid;
    for _ in 0..2 {
        terminal.press("\x1a");
        terminal.expect("Stopped");
        assert_eq!(state(pid), 'T');
        node.await_phase("job", "running");
        terminal.press("fg\n");
        until_true("it goes on", || state(pid) != 'T');
        job.assert_running();
    }
    job.finish();
    terminal.press("echo status-$?\n");
    terminal.expect("status-0");
}

#[test]
fn a_hang_up_ends_a_job_but_not_one_under_nohup() {
    let node = Node::start();
    let mut terminal = Terminal::open(&node);
    terminal.press(
        "nohup $H run --name kept -- sleep 600 >/dev/null & $H run --name plain -- sleep 600 &\n",
    );
    let [kept, plain] = ["kept", "plain"]
        .map(|name| node.await_phase(name, "running")["pid"].as_u64().unwrap() as u32);
    terminal.press("kill -HUP $$\n");
    until_true("the plain job ends", || {
        !holdover_tests::is_alive(plain) && node.holds().len() == 1
    });
    assert_eq!(node.await_phase("kept", "running")["pid"], kept);
    let launcher = holdover_tests::proc_status(kept, "PPid").unwrap().parse().unwrap();
    node.holdover("delete kept").ok();
    until_true("its launcher returns", || !holdover_tests::is_alive(launcher));
}

#[test]
fn the_terminals_keys_reach_a_job_that_makes_its_own_group() {
    let node = Node::start();
    let (mut terminal, job) = (Terminal::open(&node), node.trace("job"));
    terminal.press(&format!(
        "$H run -- timeout 600 {} {}\n",
        workload().display(),
        job.0.display()
    ));
    let pid = job.started().pid;
    terminal.press("\x1a");
    terminal.expect("Stopped");
    until_true("it stops", || state(pid) == 'T');
    terminal.press("fg\n");
    job.assert_running();
    terminal.press("\x03");
    job.await_end();
    node.assert_nothing_left();
}

#[test]
fn a_job_stopped_and_continued_by_its_pid_does_not_strand_run() {
    let node = Node::start();
    let (mut terminal, job) = (Terminal::open(&node), node.trace("job"));
    terminal.press(&format!(
        "$H run -- {} {}; echo status-$?\n",
        workload().display(),
        job.0.display()
    ));
    let pid = job.started().pid;
    send(pid, Signal::SIGSTOP);
    until_true("it stops", || state(pid) == 'T');
    node.status();
    send(pid, Signal::SIGCONT);
    job.finish();
    terminal.expect("status-0");
}
