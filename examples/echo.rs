//! A message, a WRITE and a READ: `echo serve ADDRESS`, then `echo ADDRESS TEXT`.
#![forbid(unsafe_code)]

use rdma_verbs::{Access, Connection, Listener, RemoteSlice};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [first, second] = &args[..] else { return Err("usage: echo serve ADDRESS | echo ADDRESS TEXT".into()) };
    if first == "serve" {
        let client = Listener::bind(second)?.accept()?;
        let memory = client.pd().alloc_shared(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        client.send(&memory.remote().to_bytes())?;
        while let Some(message) = client.recv()? {
            client.send(&message)?;
        }
    } else {
        let server = Connection::connect(first)?;
        let memory = RemoteSlice::from_bytes(&server.recv()?.ok_or("the server closed")?)?;
        server.send(second.as_bytes())?;
        println!("echoed: {}", server.recv()?.ok_or("the server closed")?.escape_ascii());
        let mut copy = vec![0; second.len()];
        server.write(second.as_bytes(), memory)?;
        server.read(&mut copy, memory)?;
        println!("written and read back: {}", copy.escape_ascii());
    }
    Ok(())
}
