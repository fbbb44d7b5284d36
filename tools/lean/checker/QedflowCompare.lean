/-
Whether the proof's declarations say what the statement's do. Terms are compared part by part, down to
the imports. Three things may differ: proofs, since any two of one proposition are equal; the names of
definitions with equal values, since Lean shares its auxiliary ones; and what replaces a `sorry`.
-/
import QedflowStatement
import Lean.Meta.InferType
import Lean.Util.Recognizers

open Lean Meta

namespace Qedflow

structure Answer where
  owner : Name
  value : Expr
  /-- The variables that it may use. -/
  context : LocalContext
  /-- For each equation that it stands in: its side with `sorry`, that side filled in, and the other. -/
  equations : Array (Expr × Expr × Expr) := #[]

structure Sides where
  statement : Statement
  /-- The libraries, before any of the proof's declarations. -/
  imported : Environment

structure Compared where
  terms : Std.HashSet (Expr × Expr) := {}
  constants : Std.HashSet (Name × Name) := {}
  fillings : Std.HashMap Expr Expr := {}
  answers : Array Answer := #[]

abbrev CompareM := ReaderT Sides (StateRefT Compared MetaM)

/-- The proof's name for one of the statement's. A `module` makes names private by default. -/
def counterpart (env : Environment) (name : Name) : Name :=
  let plain := userName name
  ([name, plain, mkPrivateNameCore `Main plain].find? env.contains).getD name

/-- Lean tags a `sorry` with its place, as a third argument. -/
def isHole (e : Expr) : Bool :=
  e.isAppOfArity ``sorryAx 2
    || e.isAppOfArity ``sorryAx 3 && (e.getArg! 0).isForall && (e.getArg! 0).bindingDomain!.isConstOf ``Name

def isWholeHole : Expr → Bool
  | .lam _ _ body _ => isWholeHole body
  | e => isHole e

def differs (owner : Name) : CompareM α :=
  throwError "`{toString (userName owner)}` is not as the statement has it."

def addAnswer (owner : Name) (value : Expr) : CompareM Unit := do
  let context ← getLCtx
  modify fun s => { s with answers := s.answers.push { owner, value, context } }

def sidesOf (e : Expr) : Option (Expr × Expr) := e.iff? <|> e.eq?.map (·.2)

/-- If `a` is an equation with `sorry` on one side, the answers from `first` on stand in `b`. -/
def noteEquation (owner : Name) (first : Nat) (a b : Expr) : CompareM Unit := do
  let (some (l, r), some (x, y)) := (sidesOf a, sidesOf b) | return
  if (← get).answers.size == first || hasSorry l == hasSorry r then return
  let note (i : Nat) (it : Answer) :=
    if i < first || it.owner != owner then it
    else { it with equations := it.equations.push (if hasSorry l then (l, x, y) else (r, y, x)) }
  modify fun s => { s with answers := s.answers.mapIdx note }

mutual

/-- `a` is from the statement, and `b` from the proof. -/
partial def sameTerm (owner : Name) (a b : Expr) : CompareM Unit := do
  if (← get).terms.contains (a, b) then return
  let under (name : Name) (info : BinderInfo) (type a b : Expr) :=
    withLocalDecl name info type fun x => sameTerm owner (a.instantiate1 x) (b.instantiate1 x)
  if isHole a then
    -- Elaboration can copy a `sorry`, and each copy must get the same answer.
    let filling := b.abstract (← getLCtx).getFVars
    match (← get).fillings[a.appArg!]? with
    | some earlier => unless earlier == filling do differs owner
    | none =>
      modify fun s => { s with fillings := s.fillings.insert a.appArg! filling }
      addAnswer owner b
  else match a, b with
    | .app f x, .app g y =>
      let first := (← get).answers.size
      sameTerm owner f g; sameValue owner x y
      noteEquation owner first a b
    | .const m us, .const n vs => if us == vs then sameConstant owner m n else differs owner
    | .lam name s x info, .lam _ t y _ | .forallE name s x info, .forallE _ t y _ =>
      sameTerm owner s t; under name info t x y
    | .letE name s v x _, .letE _ t w y _ =>
      sameTerm owner s t; sameValue owner v w
      withLetDecl name t w fun it => sameTerm owner (x.instantiate1 it) (y.instantiate1 it)
    | .proj m i x, .proj n j y =>
      unless i == j do differs owner
      sameConstant owner m n; sameTerm owner x y
    | .sort _, _ | .lit _, _ | .fvar _, _ => unless a == b do differs owner
    | _, _ => differs owner
  modify fun s => { s with terms := s.terms.insert (a, b) }

/-- For terms whose types are known to be the same. -/
partial def sameValue (owner : Name) (a b : Expr) : CompareM Unit := do
  unless ← isProof b do sameTerm owner a b

/-- Compares the types, and gives the function that renames the statement's universes to the proof's. -/
partial def sameType (name : Name) (levels : List Name) (type : Expr) (theirs : ConstantInfo) :
    CompareM (Expr → Expr) := do
  unless levels.length == theirs.levelParams.length do differs name
  let renamed (e : Expr) := e.instantiateLevelParams levels (theirs.levelParams.map .param)
  withLCtx {} #[] <| sameTerm name (renamed type) theirs.type
  return renamed

partial def sameInductive (name : Name) (declaration : Declaration) : CompareM Unit := do
  let .inductDecl levels parameters types _ := declaration | differs name
  for type in types do
    let some (.inductInfo theirs) := (← getEnv).find? type.name | differs type.name
    unless theirs.all == types.map (·.name) && theirs.ctors == type.ctors.map (·.name)
        && theirs.numParams == parameters do differs type.name
    discard <| sameType type.name levels type.type (.inductInfo theirs)
    for it in type.ctors do discard <| sameType type.name levels it.type (← getConstInfo it.name)

partial def sameConstant (owner m n : Name) : CompareM Unit := do
  -- An inductive type mentions itself. A difference ends the comparison, so assuming none is safe.
  if (← get).constants.contains (m, n) then return
  modify fun s => { s with constants := s.constants.insert (m, n) }
  let { statement, imported } ← read
  let theirs ← getConstInfo n
  if let some ours := statement.constants[m]? then
    let isFixed := ours matches .defnInfo _ && !(usedBy ours).contains ``sorryAx
    unless isFixed || n == counterpart (← getEnv) m do differs owner
    let blamed := if m == n && !isAuxiliary m || !isFixed then m else owner
    let renamed ← sameType blamed ours.levelParams ours.type theirs
    if ← isProp theirs.type then return
    withLCtx {} #[] do
      match ours, theirs with
      | .defnInfo { value := a, .. }, .defnInfo { value := b, .. }
      | .opaqueInfo { value := a, .. }, .opaqueInfo { value := b, .. } =>
        if isWholeHole a then addAnswer m b else sameTerm blamed (renamed a) b
      | .axiomInfo _, .axiomInfo _ => return
      | _, _ => differs blamed
  else if m != n then differs owner
  else if let some declaration := statement.inductives[m]? then sameInductive m declaration
  else if statement.inductives.contains m.getPrefix && theirs matches .recInfo _ then
    sameConstant owner m.getPrefix m.getPrefix
  else unless imported.contains m do differs m

end

end Qedflow
