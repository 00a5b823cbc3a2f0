//! Searching a hook's reply. That can take seconds, so it is not done on the thread that reconciles.

use spread_core::hook::{Expectation, Judgement};
use tokio::sync::Semaphore;

/// A lane runs one search at a time, and a hook's hash chooses its lane. So one hook takes at most one
/// core, and rarely delays another hook.
static LANES: [Semaphore; 64] = [const { Semaphore::const_new(1) }; 64];

/// `hook` is a hash of the hook that was called.
pub async fn judge(hook: u64, expectation: &Expectation, code: i32, reply: String) -> Judgement {
    if !expectation.has_patterns() {
        return expectation.judge(code, &reply);
    }
    let expectation = expectation.clone();
    let lane = LANES[hook as usize % LANES.len()].acquire().await;
    let search = move || {
        let _lane = lane;
        expectation.judge(code, &reply)
    };
    let judged = tokio::task::spawn_blocking(search).await;
    judged.unwrap_or_else(|_| Judgement::Failed("the process is stopping".into()))
}
