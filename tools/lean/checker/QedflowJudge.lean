/-
The judge. It imports the libraries, gives each of the proof's declarations to the kernel, compares them
with the statement's, and lists their axioms. It never sees the proof's code or its compiled file.
-/
import QedflowAnswers
import Lean.AddDecl

open Lean Meta

namespace Qedflow

def standardAxioms : List Name := [``propext, ``Classical.choice, ``Quot.sound]

/-- Unfolds definitions at the head. Unlike reducing a recursor, this cannot depend on the context. -/
partial def unfolded (env : Environment) (e : Expr) : Expr :=
  match e.getAppFn with
  | .const name levels =>
    match env.find? name with
    | some (.defnInfo it) =>
      unfolded env ((it.value.instantiateLevelParams it.levelParams levels).beta e.getAppArgs)
    | _ => e
  | .letE _ _ value body _ => unfolded env ((body.instantiate1 value).beta e.getAppArgs)
  | .lam .. => if e.isApp then unfolded env e.headBeta else e
  | _ => e

partial def endsInSort (env : Environment) (e : Expr) : Bool :=
  match unfolded env e with
  | .forallE _ _ body _ => endsInSort env body
  | .sort level => level.isZero || level.isNeverZero
  | _ => false

/-- The new types occur only applied to their own parameters, under binders and other inductive types. -/
partial def occursPlainly (env : Environment) (names : List Name) (levels : List Level)
    (parameters depth : Nat) (e : Expr) : Bool :=
  let go := occursPlainly env names levels parameters
  !e.getUsedConstants.any names.contains || match unfolded env e with
    | .forallE _ type body _ | .lam _ type body _ => go depth type && go (depth + 1) body
    | e => !e.getUsedConstants.any names.contains || match e.getAppFn with
      | .const name us =>
        let arguments := e.getAppArgs
        let own := (List.range parameters).all fun i => arguments[i]? == some (.bvar (depth - 1 - i))
        arguments.all (go depth) &&
          if names.contains name then us == levels && own else (env.find? name matches some (.inductInfo _))
      | _ => false

/--
Before 4.33.1 the kernel accepts proofs of `False` from inductive types whose sort or recursion shows
only after a recursor is reduced (lean4#14806, #14807), whose parameters vary (#14582), or whose sort is
`Prop` in another spelling (#14613).
-/
def isPlain (env : Environment) : Declaration → Bool
  | .inductDecl levels parameters types _ => types.all fun type =>
    endsInSort env type.type && type.ctors.all fun it =>
      occursPlainly env (types.map (·.name)) (levels.map .param) parameters 0 it.type
  | _ => true

def nameOf : Declaration → Name
  | .thmDecl v | .defnDecl v | .opaqueDecl v | .axiomDecl v => v.name
  | .inductDecl _ _ (type :: _) _ => type.name
  | _ => .anonymous

/-- What went wrong, if anything. A failure leaves the environment as it was. -/
def faultOf (action : MetaM Unit) : MetaM (Option String) := do
  let env ← getEnv
  tryCatchRuntimeEx (action *> pure none) fun error => do
    setEnv env
    return some (← error.toMessageData.toString)

/-- `addDecl` leaves the further recursors of a nested type where only the kernel finds them. -/
partial def showRecursors (type : Name) (number := 1) : MetaM Unit := do
  let (env, name) := (← getEnv, type.str s!"rec_{number}")
  let some info@(.recInfo _) := env.toKernelEnv.find? name | return
  unless env.contains name do
    let added ← env.addConstAsync name .recursor
    added.commitConst added.asyncEnv (info? := info)
    added.commitCheckEnv added.asyncEnv
    setEnv added.mainEnv
  showRecursors type (number + 1)

def replay (imported : Environment) (declaration : Declaration) : MetaM Unit := do
  let name := nameOf declaration
  if let some known := imported.find? name then
    -- Lean proves a definition's equations again in each file that needs them.
    if let .thmDecl it := declaration then
      if it.type == known.type && it.levelParams == known.levelParams then return
    throwError "`{toString name}` is already in a library that the statement or the proof imports."
  let before ← getEnv
  if let some fault ← faultOf (addDecl declaration) then
    throwError "The kernel refuses `{toString (userName name)}`: {fault}"
  unless isPlain before declaration do
    throwError "The inductive type `{toString (userName name)}` has a form that can mislead the kernel."
  if declaration matches .inductDecl .. then showRecursors name

def axiomsOf (env : Environment) (names : Array Name) : Array Name :=
  reached names (fun it => ((env.find? it).map usedBy).getD #[]) |>.filter fun it =>
    env.find? it matches none | some (.axiomInfo _)

def judge (statement : Statement) (proof : File) : MetaM Json := do
  let sides : Sides := { statement, imported := ← getEnv }
  let mut faults : Array (Name × String) := #[]
  for declaration in proof.declarations do
    if let some fault ← faultOf (replay sides.imported declaration) then
      faults := faults.push (nameOf declaration, fault)
  let env ← getEnv
  let axioms := axiomsOf env (statement.targets.map (counterpart env ·.name) |>.filter env.contains)
  let mut passed : Array Name := #[]
  let mut theorems : Array Expr := #[]
  let compared ← IO.mkRef ({} : Compared)
  for target in statement.targets do
    let (name, shown) := (counterpart env target.name, userName target.name)
    let some theirs := env.find? name
      | unless faults.any (userName ·.1 == shown) do
          faults := faults.push (shown, s!"The proof has no safe declaration named `{shown}`.")
        continue
    let own := if axioms.all standardAxioms.contains then #[] else axiomsOf env #[name]
    let fault ← faultOf do
      compared.set (← ((sameConstant name target.name name).run sides).run (← compared.get)).2
      if own.contains ``sorryAx then throwError "`{toString shown}` rests on `sorry`."
      if let some other := own.find? (!standardAxioms.contains ·) then
        throwError "`{toString shown}` rests on the axiom `{toString other}`, which is not allowed."
      if (target matches .thmInfo _) && !(theirs matches .thmInfo _) then
        throwError "`{toString shown}` must be a theorem."
    if let some fault := fault then faults := faults.push (name, fault)
    else
      passed := passed.push name
      if ← isProp theirs.type then theorems := theorems.push theirs.type
  -- A definition that no theorem rests on may be left out, but another under its name would mislead.
  if faults.isEmpty then
    let definitions := statement.constants.toList.filter fun (name, info) =>
      !(info matches .thmInfo _) && !isAuxiliary name && !(info.type.getUsedConstants.any (`Lean).isPrefixOf)
    for name in definitions.map (·.1) ++ statement.inductives.keys do
      if env.contains name then
        let same := ((sameConstant name name name).run sides).run (← compared.get)
        if let some fault ← faultOf (discard same) then faults := faults.push (name, fault)
  let mut answers : Array Json := #[]
  for answer in (← compared.get).answers do
    let shown := toString (userName answer.owner)
    let fault ← faultOf <| withCurrHeartbeats do
      if let some why ← restates sides theorems answer then
        throwError "The answer in `{shown}` is not accepted: {why}. Give it explicitly."
    if let some fault := fault then faults := faults.push (answer.owner, fault)
    answers := answers.push (Json.mkObj [("name", shown), ("text", ← answerText sides answer)])
  return Json.mkObj [
    ("passed", namesAsJson passed),
    ("faults", toJson (faults.map fun (name, fault) => (toString (userName name), fault))),
    ("axioms", toJson (axioms.map toString)),
    ("answers", .arr answers)]

/-- Each part becomes a folder's or a file's name, and must not lead out of the libraries. -/
def isModuleName : Name → Bool
  | .str parent part =>
    !part.isEmpty && part != "." && part != ".." && !part.any (fun c => c == '/' || c.toNat < 32)
      && (parent.isAnonymous || isModuleName parent)
  | _ => false

/-- Judges `Proof.text` against `Statement.text`, and prints the findings as one line of JSON. -/
unsafe def judgeMain (_ : List String) : IO Unit := onThread do
  let (given, proof) := (← readFile "Statement.text", ← readFile "Proof.text")
  let statement := Statement.of given
  unless proof.imports.contains `Init do throw (.userError "it begins with `prelude`")
  unless proof.imports.all isModuleName do throw (.userError "it imports a file by its path")
  -- The libraries' notation is needed only to print answers.
  let loadExts := statement.targets.any fun it => !(it matches .thmInfo _) || hasSorry it.type
  if loadExts then enableInitializersExecution
  -- With the statement's imports always there, the proof cannot give their names other meanings.
  let imports := (given.imports ++ proof.imports).map fun module => { module : Import }
  let env ← importModules imports {} (leakEnv := true) (loadExts := loadExts)
  let options := ({} : Options).setBool `Elab.async false |>.setBool `pp.deepTerms true
    |>.set `maxHeartbeats (0 : Nat) |>.set `maxRecDepth (100000 : Nat) |>.set `pp.maxSteps (100000 : Nat)
  let context : Core.Context :=
    { fileName := "Main.lean", fileMap := default, options, maxHeartbeats := 0, maxRecDepth := 100000 }
  let (findings, _) ← (judge statement proof).run'.toIO context { env }
  IO.println findings.compress

end Qedflow
