//! Each operator as an expression over PyTorch's.

use itertools::Itertools;

use super::spelling::{self, string};
use super::{Writer, Written};
use crate::ir::{Class, DType, Int, Node, NodeId, Op, ReduceOp};

impl Writer<'_> {
    /// The value of `node`. For a collective, that is a launch to wait for.
    pub(super) fn expression(&mut self, node: &Node) -> Written {
        let (op, result) = (node.op(), node.ty.tensor().map(|ty| ty.dtype));
        let values = node.operands.iter().skip(usize::from(op == Op::Where));
        let dtype = values.filter_map(|&id| self.graph[id].ty.tensor()).next().map(|ty| ty.dtype);
        // PyTorch stores 8-bit floats, but does not compute with them.
        let computes = matches!(op, Op::Matmul | Op::Addmm | Op::IndexAdd)
            || [Class::Pointwise, Class::Reduction, Class::Lanewise].iter().any(|&c| op.is(c));
        let widens = computes && op != Op::Cast && dtype.is_some_and(is_fp8);
        let operands = node.operands.iter().map(|&id| {
            let value = self.value(id)?;
            Ok::<_, String>(match self.graph[id].ty.tensor() {
                Some(ty) if widens && is_fp8(ty.dtype) => format!("{value}.float()"),
                None if computes && dtype == Some(DType::Bool) => format!("bool({value})"),
                _ => value,
            })
        });
        let operands: Vec<String> = operands.try_collect()?;
        let expression = self.apply(node, &operands)?;
        Ok(match result.filter(|&result| widens && is_fp8(result)) {
            Some(result) => format!("({expression}).to({})", spelling::dtype(result)),
            None => expression,
        })
    }

    /// Whether both factors are stacks of equally many matrices, so that neither is broadcast.
    fn multiplies_stacks(&self, node: &Node) -> bool {
        let mut factors = node.operands.iter().rev().take(2).map(|&id| self.graph[id].ty.shape());
        factors.all(|shape| shape.len() == 3 && shape[0] == node.ty.shape()[0])
    }

    /// The keyword arguments for the factors of an `addmm` that are not 1.
    fn factors(&self, node: &Node) -> Written {
        let factors = node.operator.named_attrs().filter(|(name, _)| *name != "mirror");
        factors.map(|(name, x)| self.number(x).map(|x| format!(", {name}={x}"))).collect()
    }

    fn apply(&mut self, node: &Node, operands: &[String]) -> Written {
        let (operator, op) = (&node.operator, node.op());
        let [a, b, c] = [0, 1, 2].map(|index| operands.get(index).map_or("", String::as_str));
        let is_number = |index: usize| self.graph[node.operands[index]].ty.is_number();
        let function = |name: &str| format!("torch.{name}({})", operands.join(", "));
        let infix = |sign: &str| format!("{a} {sign} {b}");
        let (dim, dtype) = (|| operator.dim(), node.ty.tensor().map(|ty| ty.dtype));
        let positions = || format!("_from_start({b}, {a}.shape[{}])", dim());
        // Left alone, PyTorch would accumulate integers as i64.
        let accumulator = dtype.filter(|dtype| dtype.is_integer() && *dtype != DType::I64);
        let accumulator = accumulator.map(|dtype| format!(", dtype={}", spelling::dtype(dtype)));
        let accumulator = accumulator.unwrap_or_default();

        Ok(match op {
            Op::Input | Op::Literal => unreachable!("it has no statement"),
            Op::Full => {
                let (shape, dtype) =
                    (self.ints(&operator.shape())?, spelling::dtype(operator.dtype()));
                format!(
                    "torch.full({shape}, {}, dtype={dtype}, device=device)",
                    self.number(operator.value())?
                )
            }
            Op::Iota => format!("torch.arange({}, device=device)", self.int(operator.size())?),

            Op::Neg => format!("-{a}"),
            Op::Not => format!("~{a}"),
            Op::Abs | Op::Sign | Op::Relu | Op::Sqrt | Op::Rsqrt | Op::Reciprocal | Op::Exp => {
                function(op.name())
            }
            Op::Expm1 | Op::Log | Op::Log1p | Op::Erf | Op::Sin | Op::Cos | Op::Tanh => {
                function(op.name())
            }
            Op::Sigmoid | Op::Round | Op::Floor | Op::Ceil | Op::Trunc => function(op.name()),
            Op::Exp2 | Op::Log2 | Op::Log10 => function(op.name()),
            Op::Remainder | Op::Pow | Op::Where => function(op.name()),
            Op::Cast => format!("{a}.to({})", spelling::dtype(operator.dtype())),
            Op::Add => infix("+"),
            Op::Sub => infix("-"),
            Op::Mul => infix("*"),
            // `number / tensor` would round twice.
            Op::Div if is_number(0) => function("div"),
            Op::Div => infix("/"),
            Op::FloorDiv => format!("torch.div({a}, {b}, rounding_mode=\"floor\")"),
            Op::TruncDiv => format!("torch.div({a}, {b}, rounding_mode=\"trunc\")"),
            Op::Fmod if is_number(0) => format!("torch.fmod({b}.new_full([], {a}), {b})"),
            Op::Fmod => function("fmod"),
            Op::Maximum | Op::Minimum => match (is_number(0), is_number(1)) {
                (true, _) => format!("{b}.{}({b}.new_full([], {a}))", op.name()),
                (_, true) => format!("{a}.{}({a}.new_full([], {b}))", op.name()),
                _ => function(op.name()),
            },
            Op::Eq => infix("=="),
            Op::Ne => infix("!="),
            Op::Lt => infix("<"),
            Op::Le => infix("<="),
            Op::Gt => infix(">"),
            Op::Ge => infix(">="),
            Op::And => infix("&"),
            Op::Or => infix("|"),
            Op::Xor => infix("^"),

            // PyTorch would take no dimensions to mean all.
            Op::Sum | Op::Prod | Op::Amax | Op::Amin if operator.dims().is_empty() => {
                format!("{a}.clone()")
            }
            Op::Sum => format!("{a}.sum({:?}, keepdim=True{accumulator})", operator.dims()),
            Op::Prod => operator
                .dims()
                .iter()
                .fold(a.to_owned(), |x, dim| format!("{x}.prod({dim}, keepdim=True{accumulator})")),
            Op::Amax | Op::Amin => {
                let (dims, name) = (operator.dims(), op.name());
                let sizes = self.graph[node.operands[0]].ty.shape();
                let may_be_empty =
                    |&dim: &usize| sizes[dim].values().is_none_or(|n| n.contains(&0));
                match dims.iter().copied().filter(may_be_empty).collect_vec() {
                    none if none.is_empty() => format!("{a}.{name}({dims:?}, keepdim=True)"),
                    some => format!(
                        "_never_empty({a}, {some:?}, \"{name}\").{name}({dims:?}, keepdim=True)"
                    ),
                }
            }
            Op::Cumsum => format!("{a}.cumsum({}{accumulator})", dim()),
            Op::Argsort | Op::TopK => {
                let order = if operator.descending() { ", descending=True" } else { "" };
                let sorted = format!("{a}.argsort(dim={}, stable=True{order})", dim());
                match op {
                    Op::Argsort => sorted,
                    _ => format!("{sorted}.narrow({}, 0, {})", dim(), operator.count()),
                }
            }
            Op::Argmax | Op::Argmin => {
                let operand = self.graph[node.operands[0]].ty.tensor();
                let cast =
                    if operand.is_some_and(|x| x.dtype == DType::Bool) { ".byte()" } else { "" };
                format!("{a}{cast}.{}({}, keepdim=True)", op.name(), dim())
            }

            Op::Matmul | Op::Addmm if let Some(&symmetric) = self.products.own.get(&*node.name) => {
                let symmetric = if symmetric { "True" } else { "False" };
                let operands = match op {
                    Op::Matmul => format!("{a}, {b}"),
                    _ => format!("{b}, {c}, {a}{}", self.factors(node)?),
                };
                format!("_product({operands}, symmetric={symmetric}, kernels=kernels)")
            }
            Op::Matmul if operator.wide() => format!("_wide_matmul({a}, {b})"),
            Op::Matmul if self.multiplies_stacks(node) => format!("torch.bmm({a}, {b})"),
            Op::Matmul => infix("@"),
            Op::Addmm => {
                let name = match node.ty.shape().len() {
                    2 => "torch.addmm",
                    _ if self.multiplies_stacks(node) => "torch.baddbmm",
                    _ => "_batched_addmm",
                };
                format!("{name}({a}, {b}, {c}{})", self.factors(node)?)
            }
            Op::Attention | Op::AttentionBackward => self.attention(node, operands)?,

            Op::Transpose => format!("{a}.permute({:?})", operator.perm()),
            Op::Reshape | Op::Expand => {
                let sizes = operator.shape().into_iter();
                let sizes =
                    sizes.map(|size| if size == Int::Unknown { Int::Const(-1) } else { size });
                format!("{a}.{}({})", op.name(), self.ints(&sizes.collect_vec())?)
            }
            Op::Slice => {
                let step = self.int(operator.step())?;
                let step = if step == "1" { String::new() } else { format!(":{step}") };
                format!(
                    "{a}[{}{}:{}{step}]",
                    ":, ".repeat(dim()),
                    self.int(operator.start())?,
                    self.int(operator.end())?
                )
            }
            Op::Fence => a.to_string(),
            Op::AsComplex | Op::AsReal => format!("_{}({a})", op.name()),
            Op::Flip => format!("{a}.flip({})", dim()),
            Op::Shard => {
                let (group, size) = (operator.group(), &node.ty.shape()[dim()]);
                let (start, length) = match (size.is_static(), self.int(size)?) {
                    (true, length) => (self.int(&group.offsets(size))?, length),
                    (_, length) => {
                        (format!("{} * {length}", self.int(&group.positions())?), length)
                    }
                };
                format!("{a}.narrow({}, {start}, {length})", dim())
            }
            Op::ByRank => format!("{}[{}]", spelling::tuple(operands), self.int(operator.pick())?),
            Op::Concat => format!("torch.cat([{}], {})", operands.join(", "), dim()),
            Op::Pad => {
                let (before, after) = (self.int(operator.before())?, self.int(operator.after())?);
                format!(
                    "_pad({a}, {}, {before}, {after}, {})",
                    dim(),
                    self.number(operator.value())?
                )
            }
            Op::TakeAlong => format!("{a}.gather({}, {})", dim(), positions()),
            Op::IndexSelect => format!("{a}[{}{b}.long()]", ":, ".repeat(dim())),
            Op::IndexAdd | Op::IndexCopy => {
                format!("{a}.{}({}, {}, {c})", op.name(), dim(), positions())
            }

            Op::AllGather => {
                let (group, sizes) = (operator.group(), self.gathered_sizes(node)?);
                format!("_all_gather({a}, {}, {}{sizes})", dim(), self.group(group))
            }
            Op::AllReduce | Op::ReduceScatter => {
                let how = match operator.reduce_op() {
                    ReduceOp::Prod => string("product"),
                    how => string(how.name()),
                };
                let dim = if op == Op::AllReduce { String::new() } else { format!("{}, ", dim()) };
                format!("_{}({a}, {how}, {dim}{})", op.name(), self.group(operator.group()))
            }
            Op::AllToAll => {
                let (split, concat) = (operator.split_dim(), operator.concat_dim());
                let by_columns = self.products.by_columns.contains(&*node.name);
                let name = if by_columns { "_all_to_all_by_columns" } else { "_all_to_all" };
                format!("{name}({a}, {split}, {concat}, {})", self.group(operator.group()))
            }
            Op::AllToAllV => {
                let [send, receive] =
                    [operator.send(), operator.receive()].map(|rows| self.ints(&rows));
                let group = self.group(operator.group());
                format!("_all_to_all_v({a}, {}, {}, {group})", send?, receive?)
            }
            Op::AllToAllVDev => {
                let (capacity, group) =
                    (self.int(operator.capacity())?, self.group(operator.group()));
                let padded = if operator.padded() { "True" } else { "False" };
                let most = |size: &Int| size.values().and_then(|all| all.iter().copied().max());
                let most = most(&self.graph[node.operands[0]].ty.shape()[0])
                    .zip(most(operator.capacity()));
                let most = most.ok_or("its rows are not static")?;
                format!("_all_to_all_vdev({a}, {b}, {c}, {capacity}, {padded}, {most:?}, {group})")
            }
            Op::Broadcast => {
                let root = self.int(operator.root())?;
                format!("_broadcast({a}, {root}, {})", self.group(operator.group()))
            }
            Op::Permute => {
                let group = operator.group();
                let position = |rank: Option<usize>| rank.map_or(-1, |r| group.position(r) as i64);
                let mut receivers = vec![None; group.world_size()];
                let senders =
                    (0..group.world_size()).map(|to| operator.sender_to(to)).collect_vec();
                for (to, from) in senders.iter().enumerate() {
                    from.iter().for_each(|&from| receivers[from] = Some(to));
                }
                let [source, target] = [senders, receivers]
                    .map(|ranks| self.int(&Int::per_rank(ranks.into_iter().map(position))));
                format!("_permute({a}, {}, {}, {})", source?, target?, self.group(group))
            }

            Op::Wait => format!("{a}.wait()"),
            Op::Item => format!("_item({a})"),
            Op::Call => self.call(node)?,
            Op::Get => format!("{a}[{}]", self.int(operator.index())?),
        })
    }

    fn attention(&self, node: &Node, operands: &[String]) -> Written {
        let operator = &node.operator;
        let mut arguments = operands.to_vec();
        arguments.push(format!("scale={}", self.number(operator.scale())?));
        if operator.causal() {
            arguments.push(format!("offset={}", self.int(operator.offset())?));
        }
        if operator.kernel() != "any" {
            arguments.push(format!("kernel={}", string(operator.kernel())));
        }
        let is_own = |user: &Node| user.operands.iter().any(|&x| self.graph[x].name == node.name);
        let mut seconds =
            self.graph.nodes().filter(|(_, user)| user.op() == Op::Get && is_own(user));
        if node.op() == Op::Attention && seconds.all(|(_, x)| *x.operator.index() == Int::Const(0))
        {
            arguments.push("only_output=True".to_owned());
        }
        Ok(format!("_{}({})", node.op().name(), arguments.join(", ")))
    }

    /// The argument that lists the peers' sizes in an uneven gather.
    fn gathered_sizes(&self, node: &Node) -> Written {
        let Some(sizes) = node.operator.sizes() else { return Ok(String::new()) };
        let of_peers = (0..self.graph.world_size()).map(|rank| {
            let peers = node.operator.group().peers(rank).iter();
            peers
                .map(|&peer| sizes.at(peer))
                .collect::<Option<Vec<_>>>()
                .map(|all| format!("{all:?}"))
        });
        let table = of_peers.collect::<Option<_>>().ok_or("its `sizes` are not static")?;
        Ok(format!(", sizes={}", self.table(table)))
    }

    pub(super) fn value(&self, id: NodeId) -> Written {
        match self.graph[id].operator.literal() {
            Some(value) => self.number(value),
            None => Ok(self.variables[id.0].clone()),
        }
    }
}

fn is_fp8(dtype: DType) -> bool {
    dtype.is_float() && dtype.bytes() == 1
}
