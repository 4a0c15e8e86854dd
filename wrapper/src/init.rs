//! The duties of process 1: pass signals on, reap orphans, and end as the app did. Only this thread starts or signals a
//! process, so no pid is used after it was reaped. The others give it orders.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use cloudtaser_protocol::wire::Delivery;
use rustix::process::{self, Pid, WaitOptions, getpgid, getpgrp, kill_process_group, wait};

use crate::app::declared::{self, Asker, Request};
use crate::app::{App, Environment, interposer};
use crate::keeper::Keeper;
use crate::score::Score;
use crate::secrets::{Files, Kept, leave_no_trace};
use crate::settings::Settings;
use crate::startup::Start;
use crate::sys::{self, Launch, Signal, Signals};
use crate::{Failure, log};

/// A Service goes on sending to a pod for a moment after its deletion, so an app that a rotation stops serves that long.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
const MAX_WAITING_ORDERS: usize = 64;

pub enum Order {
    /// Send the app the rotation's signal.
    Signal,
    /// Stop the app, and start it with these values.
    Restart(Kept<Delivery>),
    /// No rotation is the cause of the stop, so it need not wait.
    StopDraining,
    Run(Request),
    Abandon(Asker),
}

#[derive(Clone)]
pub struct Orders(SyncSender<Order>);

impl Orders {
    pub fn give(&self, order: Order) {
        _ = self.0.send(order);
        sys::wake_main_thread();
    }
}

enum Phase {
    Running,
    /// The app was told to stop, and is killed at this time.
    Restarting(Kept<Delivery>, Instant),
    /// This signal is held back until that time.
    Draining(i32, Instant),
    /// An app that is still there at this time did not take its signal for a stop.
    Stopping(Instant),
}

pub struct Init<'a> {
    settings: Arc<Settings>,
    signals: &'a Signals,
    keeper: Arc<Keeper>,
    orders: Receiver<Order>,
    app: App,
    pid: Pid,
    /// What the app was started with, where probes or hooks need it.
    values: Option<Kept<Delivery>>,
    commands: Vec<(Pid, Asker)>,
    grace: Duration,
    phase: Phase,
    /// A rotation that came while the app seemed to be stopping.
    postponed: Option<Order>,
}

/// A shell's status for a process that a signal ended.
pub fn status_for(signal: i32) -> u8 {
    (128 + signal) as u8
}

impl<'a> Init<'a> {
    pub fn start(
        settings: Arc<Settings>,
        files: Files,
        start: Start,
        signals: &'a Signals,
    ) -> Result<Self, Failure> {
        let (sender, orders) = mpsc::sync_channel(MAX_WAITING_ORDERS);
        let (sender, values) = (Orders(sender), Kept::new(&start.delivery)?);
        let keeper = Keeper::new(settings.clone(), files, &start, sender.clone())?;
        let launch = || {
            let environment = Environment::build(&settings, &start.app, &start.delivery)?;
            keeper.write_files(&start.delivery)?;
            if !settings.declared.is_empty() {
                let listener = declared::listen(&settings.run_folder)?;
                thread::Builder::new().spawn(move || declared::serve(&listener, &sender))?;
            }
            launch_and_score(
                &settings,
                &start,
                environment,
                Score::measure(&start, &values),
                signals,
            )
        };
        let pid = launch().inspect_err(|_| keeper.finish())?;
        keeper.begin();

        let grace = Duration::from_secs(start.vouched.grace_seconds.into());
        let values = Some(values).filter(|_| !settings.declared.is_empty());
        Ok(Self {
            settings,
            signals,
            keeper,
            orders,
            app: start.app,
            pid,
            values,
            commands: Vec::new(),
            grace,
            phase: Phase::Running,
            postponed: None,
        })
    }

    pub fn supervise(mut self) -> Result<u8, Failure> {
        let status = self.until_the_app_ends();
        self.keeper.finish();
        status
    }

    /// Sleeps in the kernel between signals, so it uses no CPU while the app runs.
    fn until_the_app_ends(&mut self) -> Result<u8, Failure> {
        loop {
            // SIGCHLD does not queue, so one may stand for many children.
            while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
                let by_signal = || status_for(status.terminating_signal().unwrap_or_default());
                let status = status
                    .exit_status()
                    .map_or_else(by_signal, |code| code as u8);
                self.commands
                    .extract_if(.., |(own, _)| *own == pid)
                    .for_each(|(_, asker)| asker.tell(status));
                if pid == self.pid {
                    let Phase::Restarting(values, _) =
                        std::mem::replace(&mut self.phase, Phase::Running)
                    else {
                        return Ok(status);
                    };
                    leave_no_trace(|| self.start_again(values))?;
                }
            }
            while let Ok(order) = self.orders.try_recv() {
                self.obey(order);
            }
            let deadline = match self.phase {
                Phase::Restarting(_, deadline)
                | Phase::Draining(_, deadline)
                | Phase::Stopping(deadline) => Some(deadline),
                Phase::Running => None,
            };
            match self.signals.wait(deadline)? {
                Some(signal) if signal.number == libc::SIGCHLD || self.app_got_it_too(signal) => {}
                Some(signal) => self.pass_on(signal.number),
                None => self.time_is_up(),
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match (order, &mut self.phase) {
            (Order::Signal, Phase::Running) => {
                sys::send_signal(self.pid, self.settings.rotation_signal)
            }
            (Order::Restart(values), Phase::Running) => {
                sys::send_signal(self.pid, libc::SIGTERM);
                self.phase = Phase::Restarting(values, Instant::now() + self.grace);
            }
            (Order::Restart(newer), Phase::Restarting(values, _)) => *values = newer,
            (order @ (Order::Signal | Order::Restart(_)), _) => self.postponed = Some(order),
            (Order::StopDraining, Phase::Draining(..)) => self.time_is_up(),
            (Order::Run(request), _) => {
                let asker = request.asker.clone();
                match leave_no_trace(|| self.run(request)) {
                    Ok(pid) => self.commands.push((pid, asker)),
                    Err(failure) => asker.refuse(&failure),
                }
            }
            (Order::Abandon(asker), _) => {
                for (pid, _) in self.commands.iter().filter(|(_, own)| own.is(&asker)) {
                    _ = kill_process_group(*pid, process::Signal::KILL);
                }
            }
            (Order::StopDraining, _) => {}
        }
    }

    fn pass_on(&mut self, signal: i32) {
        let is_a_stop = matches!(signal, libc::SIGTERM | libc::SIGINT | libc::SIGQUIT);
        // The stop signals of the httpd and haproxy images.
        let may_be_a_stop = is_a_stop || matches!(signal, libc::SIGWINCH | libc::SIGUSR1);
        if matches!(self.phase, Phase::Running)
            && may_be_a_stop
            && self.keeper.may_be_replaced_now()
        {
            self.phase =
                Phase::Draining(signal, Instant::now() + LONGEST_DRAIN.min(self.grace / 3));
        } else if is_a_stop {
            self.stop_with(signal);
        } else {
            sys::send_signal(self.pid, signal);
        }
    }

    fn stop_with(&mut self, signal: i32) {
        let stopping = Phase::Stopping(Instant::now() + self.grace + LONGEST_DRAIN);
        if let Phase::Restarting(values, _) = std::mem::replace(&mut self.phase, stopping) {
            self.postponed = Some(Order::Restart(values));
        }
        sys::send_signal(self.pid, signal);
    }

    fn time_is_up(&mut self) {
        match &mut self.phase {
            Phase::Restarting(_, deadline) => {
                *deadline = Instant::now() + LONGEST_DRAIN;
                sys::send_signal(self.pid, libc::SIGKILL);
            }
            &mut Phase::Draining(signal, _) => self.stop_with(signal),
            Phase::Running | Phase::Stopping(_) => {
                self.phase = Phase::Running;
                _ = self.postponed.take().map(|order| self.obey(order));
            }
        }
    }

    fn start_again(&mut self, values: Kept<Delivery>) -> Result<(), Failure> {
        // What the old app left behind would hold its ports. A group's id is not reused while it has members.
        _ = kill_process_group(self.pid, process::Signal::KILL);
        let delivery = values.open()?;
        let environment = Environment::build(&self.settings, &self.app, &delivery)?;
        self.keeper.write_files(&delivery)?;
        self.pid = self
            .app
            .start(environment, |launch| launch.spawn(self.signals))?;
        self.values = self.values.take().map(|_| values);
        Ok(())
    }

    fn run(&self, Request { name, streams, .. }: Request) -> Result<Pid, Failure> {
        let (Some(words), Some(values)) = (self.settings.declared.get(&name), &self.values) else {
            return Err(format!("the pod declares no command named {name:?}").into());
        };
        let command = App::find(words.clone())?;
        let environment = Environment::build(&self.settings, &command, &values.open()?)?;
        command.start(environment, |launch| {
            Launch {
                own_group: true,
                streams: Some(streams),
                ..launch
            }
            .spawn(self.signals)
        })
    }

    /// A terminal signals its whole foreground group. Passing that on would make one Ctrl-C look like two.
    fn app_got_it_too(&self, signal: Signal) -> bool {
        signal.from_kernel
            && matches!(signal.number, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH)
            && getpgid(Some(self.pid)) == Ok(getpgrp())
    }
}

/// The score comes before the app's own output, unless the interposer has to be seen at work first.
fn launch_and_score(
    settings: &Settings,
    start: &Start,
    environment: Environment,
    score: Score,
    signals: &Signals,
) -> Result<Pid, Failure> {
    let launch = || {
        start.app.start(environment, |launch| {
            if settings.exec_mode {
                Err(launch.exec(signals))
            } else {
                launch.spawn(signals)
            }
        })
    };
    let without = match settings
        .interposer
        .as_ref()
        .map(|library| interposer::check(library, &start.app))
    {
        None => "it is off. Set cloudtaser.io/interposer: \"true\"".into(),
        Some(Err(why)) => format!("{why}. The variables are delivered as usual"),
        Some(Ok(())) if settings.exec_mode => {
            "it is preloaded, but in exec mode no wrapper stays to measure it".into()
        }
        Some(Ok(())) => {
            return launch()
                .inspect(|pid| log(score.with_interposer(Ok(interposer::confirm(*pid)))));
        }
    };
    log(score.with_interposer(Err(without)));
    launch()
}
