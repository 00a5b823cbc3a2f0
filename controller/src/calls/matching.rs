//! Searching a hook's reply, which can take seconds, away from the thread that reconciles.

use spread_core::hook::{Expectation, Judgement};
use tokio::sync::Semaphore;

/// The calls of one hook share a lane, so they take one core at most and hardly ever delay another hook.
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
