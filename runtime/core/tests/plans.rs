//! Plans made by hand: a sound one runs, and each way of breaking it is refused.

use commsat_runtime::plan::{
    Binary, BufferId, Collective, CollectiveKind, Kernel, Op, Plan, Step, View, Work,
};
use commsat_runtime::{Backend, Cpu, DType, Number, Result, Tensor, Tensors, on_threads};

/// Squares two numbers, and gathers the squares of two ranks.
fn plan(rank: usize) -> Plan {
    let [x, squares, all] = [(0, 2), (1, 2), (2, 4)]
        .map(|(buffer, len)| View::row_major(BufferId(buffer), DType::F32, &[len]));
    let mut square = Kernel::new(&[2]);
    let element = square.load(&x);
    let product = square.binary(Binary::Mul, element, element);
    square.store(product, &squares);
    let gather = Collective {
        members: vec![0, 1],
        kind: CollectiveKind::AllGather,
        input: squares,
        out: all.clone(),
        peer_kernel: None,
    };
    let steps = [("square", Work::Kernel(square)), ("gather", Work::Collective(gather))];
    Plan {
        rank,
        buffers: vec![0..8, 256..264, 512..528],
        inputs: vec![("x".into(), x)],
        outputs: vec![("all".into(), all)],
        steps: steps.map(|(name, work)| Step { name: name.into(), work }).into(),
        ..Plan::default()
    }
}

/// Rank 0's output.
fn run(plans: &[Plan]) -> Result<Vec<f64>> {
    let outcomes = on_threads(plans.len(), |peers| {
        let x =
            Tensor::from_fn(DType::F32, &[2], |i| Number::Int((2 * peers.rank() + i + 1) as i64));
        Cpu::default().run(&plans[peers.rank()], &Tensors::from([("x".into(), x)]), peers)
    })?;
    Ok(outcomes[0].outputs["all"].numbers().map(Number::to_f64).collect())
}

fn refusal(damage: impl Fn(&mut Plan)) -> String {
    let mut broken = plan(1);
    damage(&mut broken);
    let error = run(&[plan(0), broken]).unwrap_err().to_string();
    error.split_once("invalid plan: ").unwrap().1.to_owned()
}

fn kernel(plan: &mut Plan) -> &mut Kernel {
    let Work::Kernel(kernel) = &mut plan.steps[0].work else { unreachable!() };
    kernel
}

fn collective(plan: &mut Plan) -> &mut Collective {
    let Work::Collective(collective) = &mut plan.steps[1].work else { unreachable!() };
    collective
}

#[test]
fn a_sound_plan_runs() {
    assert_eq!(run(&[plan(0), plan(1)]), Ok(vec![1.0, 4.0, 9.0, 16.0]));
}

#[test]
fn alone_a_rank_stands_in_for_its_peers() {
    assert_eq!(run(&[plan(1).without_collectives()]), Ok(vec![1.0, 4.0, 1.0, 4.0]));
}

#[test]
fn a_step_must_stay_in_its_own_memory() {
    const LEAVES: &str = "`square`: a view leaves its buffer";
    assert_eq!(refusal(|p| kernel(p).stores[0].to.offset = 1), LEAVES);
    assert_eq!(refusal(|p| kernel(p).stores[0].to.strides = vec![-1]), LEAVES);
    assert_eq!(refusal(|p| kernel(p).stores[0].to.strides = vec![isize::MAX]), LEAVES);
    assert_eq!(
        refusal(|p| kernel(p).stores[0].to.buffer = BufferId(3)),
        "`square`: no such buffer"
    );
    assert_eq!(refusal(|p| p.buffers[1] = 260..268), "`arena`: a buffer is not aligned");
    assert_eq!(
        refusal(|p| p.buffers[2] = 256..272),
        "`gather`: it overwrites what it reads, or an input"
    );
}

#[test]
fn a_kernel_must_be_well_typed() {
    assert_eq!(refusal(|p| kernel(p).shape = vec![3]), "`square`: shapes differ");
    assert_eq!(
        refusal(|p| kernel(p).exprs[1].op = Op::Cast(1)),
        "`square`: an operand is not yet computed"
    );
    assert_eq!(
        refusal(|p| kernel(p).exprs[1].op = Op::Binary(Binary::Xor, 0, 0)),
        "`square`: an expression is ill-typed"
    );
}

#[test]
fn collectives_must_meet() {
    assert_eq!(refusal(|p| collective(p).out.shape = vec![3]), "`gather`: the result does not fit");
    assert_eq!(
        refusal(|p| collective(p).members = vec![0, 2]),
        "`gather`: the rank is not in its group"
    );
    assert!(
        refusal(|p| collective(p).members = vec![1, 0]).starts_with("collective 0 does not meet")
    );
    assert!(
        refusal(|p| (p.steps, p.outputs) = (vec![], vec![]))
            .starts_with("collective 0 does not meet")
    );
}

/// Makes the gather asynchronous, with `between` running beside it.
fn overlap(plan: &mut Plan, between: impl FnOnce(&Collective, &View) -> Kernel) {
    let x = plan.inputs[0].1.clone();
    let kernel = between(collective(plan), &x);
    let steps = [("between", Work::Kernel(kernel)), ("wait", Work::Wait(0))];
    plan.steps.extend(steps.map(|(name, work)| Step { name: name.into(), work }));
    plan.buffers.push(768..776);
}

#[test]
fn a_collective_holds_its_memory_until_it_is_awaited() {
    let spare = View::row_major(BufferId(3), DType::F32, &[2]);
    let mut sound = plan(1);
    overlap(&mut sound, |_, x| Kernel::copy(x, &spare));
    assert_eq!(run(&[plan(0), sound]), Ok(vec![1.0, 4.0, 9.0, 16.0]));

    let early = |plan: &mut Plan| {
        overlap(plan, |gather, _| Kernel::copy(&gather.out.slice(0, 0, 2, 1), &spare))
    };
    assert_eq!(refusal(early), "`between`: it reads the result of `gather` before waiting for it");
    let reused = |plan: &mut Plan| overlap(plan, |gather, x| Kernel::copy(x, &gather.input));
    assert_eq!(refusal(reused), "`between`: it overwrites memory that `gather` still holds");
    let idle =
        |plan: &mut Plan| plan.steps.insert(0, Step { name: "wait".into(), work: Work::Wait(0) });
    assert_eq!(refusal(idle), "`wait`: it waits for no collective in flight");
}

#[test]
fn a_read_must_follow_its_write() {
    let swapped = refusal(|plan| plan.steps.swap(0, 1));
    assert_eq!(swapped, "`gather`: it reads a buffer that is not yet written, or was reused");
}
