//! `run` is as transparent as `env`.

use std::os::unix::process::ExitStatusExt;

use holdover_tests::{Job, Node, Signal, Terminal, send, state, until_true, workload};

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
    // Until the launcher has seen the new group, a key goes to the old one, which is empty.
    let parent = |pid| holdover_tests::proc_status(pid, "PPid").unwrap().parse().unwrap();
    let leader = parent(pid);
    until_true("the launcher has passed the terminal on", || {
        terminal.foreground_group() == leader && state(parent(leader)) == 'S'
    });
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
    terminal.press(&format!("$H run -- {} {}\n", workload().display(), job.0.display()));
    let pid = job.started().pid;
    send(pid, Signal::SIGSTOP);
    terminal.expect("Stopped");
    let launcher = holdover_tests::proc_status(pid, "PPid").unwrap().parse().unwrap();
    send(pid, Signal::SIGCONT);
    job.finish();
    until_true("its launcher returns", || !holdover_tests::is_alive(launcher));
}

#[test]
fn a_signal_to_the_group_reaches_the_job_once() {
    let node = Node::start();
    // As the leader of its group, as a member, and as the leader of a session.
    for (index, script) in
        ["exec $H run -- \"$@\"", "trap : INT; $H run -- \"$@\"; :", "setsid $H run -- \"$@\"; :"]
            .into_iter()
            .enumerate()
    {
        let mut shell = node.shell(script);
        shell.arg("bash");
        let mut job = Job::spawn(shell, node.trace(&format!("job{index}")), "stubborn");
        let launcher: u32 =
            holdover_tests::proc_status(job.started().pid, "PPid").unwrap().parse().unwrap();
        let group = if script.contains("setsid") { launcher } else { job.launcher() };
        for round in 1..=20 {
            holdover_tests::sh(&format!("kill -INT -{group}"));
            // The launcher passes signals on in order, so a second SIGINT would come before this.
            send(launcher, Signal::SIGUSR2);
            until_true("it has had both", || {
                job.signals().iter().filter(|name| *name == "SIGUSR2").count() == round
            });
        }
        assert_eq!(job.signals(), ["SIGINT", "SIGUSR2"].repeat(20), "{script}");
        job.finish();
        assert!(job.returned().success());
    }
}

#[test]
fn where_run_leads_a_session_only_a_signal_to_its_group_reaches_the_jobs_children() {
    let node = Node::start();
    let mut shell =
        node.shell("setsid $H run -- bash -c 'trap : USR2 TERM; \"$@\" & until wait; do :; done' bash \"$@\"; :");
    shell.arg("bash");
    let mut child = Job::spawn(shell, node.trace("child"), "stubborn");
    let parent = |pid| holdover_tests::proc_status(pid, "PPid").unwrap().parse::<u32>().unwrap();
    let launcher = parent(parent(child.started().pid));
    for round in 1..=20 {
        // The lower number is taken first, so this is passed on before the next.
        send(launcher, Signal::SIGUSR2);
        holdover_tests::sh(&format!("kill -TERM -{launcher}"));
        until_true("it has had SIGTERM", || child.signals().len() >= round);
    }
    assert_eq!(child.signals(), ["SIGTERM"].repeat(20));
    child.finish();
    assert!(child.returned().success());
}

#[test]
fn a_job_that_makes_its_own_group_reads_the_terminal() {
    let node = Node::start();
    let mut terminal = Terminal::open(&node);
    terminal.press("$H run -- timeout 600 sh -c 'read word; echo got-$word'\nhello\n");
    terminal.expect("got-hello");
    terminal.expect("prompt> ");
    // The rest of its pipeline can have the terminal back.
    terminal.press("$H run -- timeout 600 sh -c 'read word; echo $word; exec cat /dev/zero' | { read a; read b </dev/tty; echo got-$a-$b; }\none\ntwo\n");
    terminal.expect("got-one-two");
}

#[test]
fn a_waiter_that_is_stopped_is_passed_and_keeps_its_place() {
    let node = Node::start();
    let (mut terminal, stopped) = (Terminal::open(&node), node.trace("stopped"));
    let (a, data) = (node.running("a", "--cpus 1", ""), node.directory("data"));
    terminal.press(&format!(
        "$H run --name stopped --cpus 1 --volume {data} -- {} {} brief\n",
        workload().display(),
        stopped.0.display()
    ));
    terminal.expect("waiting: a (");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    node.holdover(&format!("run --volume {data} -- true")).ok();
    let (b, c) = (node.submit("b", "--cpus 1", ""), {
        node.await_phase("b", "waiting");
        node.submit("c", "--cpus 1", "")
    });
    c.assert_waits("a (");
    a.finish();
    b.started();
    assert!(
        node.await_phase("stopped", "waiting")["obstacles"].to_string().contains("it is stopped")
    );

    terminal.press("fg\n");
    until_true("it waits again", || {
        node.await_phase("stopped", "waiting")["obstacles"].to_string().contains("b (")
    });
    b.finish();
    assert!(stopped.started().first < c.started().first);
}

#[test]
fn a_job_that_is_cut_short_is_no_success_and_what_it_leaves_is_named() {
    let node = Node::start();
    let overran =
        node.bash("exec $H run --max-runtime 2s -- sh -c 'trap \"exit 0\" TERM; sleep 600 & wait'");
    assert_eq!(overran.status.signal(), Some(libc::SIGTERM), "{overran:?}");
    let untidy =
        node.bash("$H run -- sh -c 'sleep 600 & until grep -q sleep /proc/$!/comm; do :; done'");
    assert!(untidy.status.success() && untidy.stderr.contains("(sleep) behind"), "{untidy:?}");
}

#[test]
fn a_command_that_cannot_run_fails_before_it_queues() {
    let node = Node::start();
    let _holder = node.running("holder", "--cpus 1", "");
    node.holdover("run --cpus 1 -- no-such-program").assert_fails(127, "no-such-program");
    node.holdover("run --cpus 1 -- /usr").assert_fails(126, "Permission denied");
}
