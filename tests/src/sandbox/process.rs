//! Child processes that cannot outlive us.

use std::{
    fs::{self, File},
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;

/// A process group and a folder that both go when this process ends, however it ends.
///
/// Destructors do not run on Ctrl-C, on SIGKILL or for statics. So a shell waits on a pipe that
/// only we hold open, and cleans up when it closes.
pub struct Group {
    folder: PathBuf,
    leader: Child,
    reaper: Child,
}

impl Group {
    pub(super) fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("workload-spread-").tempdir().unwrap().keep();
        let shell = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script, "sh"]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            shell
        };
        // The leader keeps the group's id from being reused until the group is killed.
        let leader = shell("read -r _; kill -9 0").spawn().unwrap();
        let cleanup = r#"read -r _; for _ in 1 2 3 4 5; do sleep 0.1; rm -rf "$1" && break; done"#;
        let reaper = shell(cleanup).arg(&folder).spawn().unwrap();
        Self { folder, leader, reaper }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts a member of the group. It logs to `NAME.log` in the folder.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        let log = self.folder.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.process_group(self.leader.id() as i32).stdin(Stdio::null());
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Process { child: Mutex::new(child), log }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes their pipes.
        let _ = (self.leader.wait(), self.reaper.wait());
    }
}

/// Killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = (child.kill(), child.wait());
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().try_wait().unwrap().is_none()
    }

    /// Sends a signal such as `TERM` or `STOP`.
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Waits for the process to end by itself, and returns whether it succeeded.
    pub fn await_exit(&self) -> bool {
        crate::eventually("the process to end", || {
            self.child.lock().try_wait().unwrap().ok_or_else(|| self.tail())
        })
        .success()
    }

    /// The most that it has had resident, in MiB.
    pub fn peak_memory(&self) -> u64 {
        self.peak_kibibytes() >> 10
    }

    pub fn peak_kibibytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        kib.unwrap().parse().unwrap()
    }

    pub fn sockets(&self) -> usize {
        let files = std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap();
        let targets = files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The last lines of the log.
    pub fn tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }

    #[track_caller]
    pub fn assert_running(&self) {
        let ended = self.child.lock().try_wait().unwrap();
        assert!(ended.is_none(), "{} ends with {ended:?}:\n{}", self.log.display(), self.tail());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A free port below the ephemeral range, so that no outgoing connection takes it before it is used.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..20_000)));
    let ports =
        std::iter::repeat_with(|| (12_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16);
    ports
        .take(20_000)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("no free port")
}
