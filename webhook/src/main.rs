use clap::Parser;

// A thread for each core of the node would waste memory, because each has its own allocator arena.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let args = spread_webhook::Args::parse();
    args.common.init_logging();
    spread_webhook::run(args).await
}
