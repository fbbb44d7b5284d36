/-
Answers that fill in a `sorry`: their text, and the ways of restating the question that can be told
mechanically. An answer that passes can still be a poor one.
-/
import QedflowCompare
import Lean.Meta.Transform
import Lean.Meta.ExprDefEq
import Lean.Meta.FunInfo
import Lean.Class

open Lean Meta

namespace Qedflow

def searches : List Name := [
  `Classical.choice, `Classical.choose, `Classical.epsilon, `Classical.indefiniteDescription,
  `Classical.strongIndefiniteDescription, `Classical.ofNonempty, `Classical.arbitrary, `Exists.choose,
  `Nonempty.some, `Set.Nonempty.some, `Function.invFun, `WellFounded.min, `Nat.find, `Nat.findGreatest,
  `Nat.nth, `Fin.find, `Fin.find?, `List.find?, `Array.find?, `Finset.choose, `Fintype.choose,
  `InfSet.sInf, `SupSet.sSup, `iInf, `iSup, `limUnder, `Filter.limUnder]

/-- The proof's own definitions and filled-in ones, which are part of any answer that uses them. -/
def ownValue (sides : Sides) (env : Environment) (name : Name) : Option ConstantInfo := do
  guard (!sides.imported.contains name)
  let given := sides.statement.constants[name]? <|> sides.statement.constants[userName name]?
  guard (given.all fun it => (usedBy it).contains ``sorryAx)
  let info ← env.find? name
  guard (info matches .defnInfo _ | .opaqueInfo _)
  return info

/-- With those written out. -/
def expanded (sides : Sides) (e : Expr) : MetaM Expr :=
  Core.transform e (post := fun e => return .done e.headBeta) (pre := fun e => do
    let .const name levels := e.getAppFn | return .continue
    let some info := ownValue sides (← getEnv) name | return .continue
    let some value := valueOf info | return .continue
    return .visit ((value.instantiateLevelParams info.levelParams levels).beta e.getAppArgs))

def withoutProofs (e : Expr) : MetaM Expr :=
  Meta.transform e (pre := fun e => do
    if ← isProof e then return .done (mkConst ``True.intro) else return .continue)

/-- The constants reached from these through `next`, in the order of finding. -/
def reached (start : Array Name) (next : Name → Array Name) : Array Name := Id.run do
  let mut (found, seen, waiting) := (#[], NameSet.empty, start.reverse)
  while !waiting.isEmpty do
    let name := waiting.back!
    waiting := waiting.pop
    unless seen.contains name do
      (found, seen, waiting) := (found.push name, seen.insert name, waiting ++ next name)
  return found

def hasBinder (e : Expr) : Bool := (e.find? fun it => it.isLambda || it.isForall).isSome

def underLambdas : Expr → Expr
  | .lam _ _ body _ => underLambdas body
  | e => e

def closeAtOnce (a b : Expr) : MetaM Bool :=
  withCurrHeartbeats <| withTheReader Core.Context ({ · with maxHeartbeats := 2000 * 1000 }) <|
    withOptions (·.setBool `smartUnfolding false) <|
    tryCatchRuntimeEx (withTransparency .all (isDefEq a b)) fun _ => return false

/-- Whether one side of an equation or equivalence in a theorem is the other, through the answer. -/
def repeatsOtherSide (sides : Sides) (theorems : Array Expr) (answer : Answer) (isFormula : Bool) :
    MetaM Bool := do
  -- `given` is the answer's side as the statement has it, which may hold the other side already.
  let repeats (given ours other : Expr) : MetaM Bool := do
    if other.int?.isSome || other.isConstOf ``True || other.isConstOf ``False then return false
    let written ← expanded sides ours
    if !other.isConst && other.occurs written && !other.occurs given then return true
    return !isFormula && (← closeAtOnce written other)
  if ← answer.equations.anyM fun (given, ours, other) => repeats given ours other then return true
  let name := counterpart (← getEnv) answer.owner
  let has (e : Expr) := e.getUsedConstants.contains name
  let byName (ours other : Expr) := pure (has ours && !has other && !other.isFVar) <&&> repeats ours ours other
  let found ← IO.mkRef false
  for type in theorems do
    discard <| withLCtx {} #[] <| Meta.transform type (pre := fun e => do
      if let some (a, b) := sidesOf e then
        if ← byName a b <||> byName b a then found.set true
      return .continue)
  found.get

/-- The proof's own definitions that the answer uses. -/
def ownNames (sides : Sides) (env : Environment) (answer : Answer) : Array Name :=
  let next name := (((ownValue sides env name).bind valueOf).map (·.getUsedConstants)).getD #[]
  reached answer.value.getUsedConstants next |>.filter (ownValue sides env · |>.isSome)

/-- The statement's definition, if any, that this one repeats under another name. -/
def originalOf (sides : Sides) (copy : Name) : MetaM (Option Name) := do
  for (name, info) in sides.statement.constants do
    if info matches .defnInfo _ then
      if isAuxiliary name || isAuxiliary copy || (usedBy info).contains ``sorryAx then continue
      try
        discard <| ((sameConstant name name copy).run sides).run {}
        return name
      catch _ => continue
  return none

/-- Why the answer only restates the question, if that can be told. -/
def restates (sides : Sides) (theorems : Array Expr) (answer : Answer) : MetaM (Option String) :=
  withLCtx answer.context #[] do
    let env ← getEnv
    let type ← inferType answer.value
    let whole ← expanded sides answer.value
    let value ← withoutProofs whole
    let used := value.getUsedConstants
    if let some name := used.find? searches.contains then
      return s!"it chooses or searches for a solution, with `{name}`"
    let ofType := reached type.getUsedConstants fun name =>
      if sides.imported.contains name then #[] else ((env.find? name).map usedBy).getD #[]
    for name in used do
      if let some (.defnInfo it) := sides.statement.constants[name]? then
        let ofStructure := it.hints matches .abbrev && sides.statement.inductives.contains name.getPrefix
        let isInstance := it.type.getForallBody.getAppFn.constName?.any (isClass env ·)
        unless isAuxiliary name || ofStructure || isInstance || ofType.contains name do
          return s!"it uses the statement's own `{userName name}`"
      else if let some (.inductInfo it) := env.find? name then
        if !sides.imported.contains name && !ofType.contains name && it.type.getForallBody.isProp then
          return s!"it uses the predicate `{userName name}`"
    for copy in ownNames sides env answer do
      if let some name ← originalOf sides copy then
        unless ofType.contains name do return s!"it uses a copy of the statement's `{userName name}`"
    -- Instances are not printed, so one could give `4` any meaning.
    let isOwnInstance (name : Name) := match env.find? name with
      | some (.ctorInfo it) => isClass env it.induct && it.induct != ``Decidable && !ofType.contains it.induct
      | _ => false
    if let some name := used.find? isOwnInstance then
      return s!"it gives notation its own meaning, with `{name}`"
    let decidesClaim (e : Expr) :=
      e.isAppOfArity ``Classical.propDecidable 1 && !e.hasLooseBVars && !e.hasFVar
    if (value.find? decidesClaim).isSome then return "it depends on a claim that it leaves undecided"
    let type ← whnf type
    unless value.hasFVar do
      if type.isProp && !value.isConstOf ``True && !value.isConstOf ``False then
        return "it is neither `True` nor `False`"
      if type.isConstOf ``Bool && !value.isConstOf ``true && !value.isConstOf ``false then
        return "it is neither `true` nor `false`"
      if [``Nat, ``Int, `Rat].any type.isConstOf && hasBinder value then
        return "it is a computation, not a number in closed form"
    let isPredicate ← forallTelescopeReducing type fun _ result => return result.isProp
    let isFormula := !hasBinder (underLambdas value) && (!isPredicate || (underLambdas value).isConst)
    if ← repeatsOtherSide sides theorems answer isFormula then
      return "it repeats the other side of the theorem"
    return none

/-- Whether it has a computed value in it, and not only types, variables, proofs and instances. -/
def holdsValue (e : Expr) : MetaM Bool := do
  let found ← IO.mkRef false
  discard <| Meta.transform e (skipConstInApp := true) (pre := fun e => do
    if ← pure e.isFVar <||> isProof e <||> return (← isClass? (← inferType e)).isSome then return .done e
    if ← isTypeFormer e then return .continue
    found.set true
    return .done e)
  found.get

/-- Lean prints `(-1 : Fin (k + 1)).val` as `↑(-1)`, so an implicit argument could hide the question. -/
def shownInFull (e : Expr) : MetaM String := do
  let hidden ← IO.mkRef (#[] : Array String)
  discard <| Meta.transform e (pre := fun e => do
    if ← isProof e <||> return (← isClass? (← inferType e)).isSome then return .done e
    let arguments := e.getAppArgs
    for argument in arguments, it in (← getFunInfoNArgs e.getAppFn arguments.size).paramInfo do
      if ← pure (it.isImplicit || it.isStrictImplicit) <&&> holdsValue argument then
        let text := toString (← ppExpr argument)
        hidden.modify fun all => if all.contains text then all else all.push text
    return .continue)
  let text := toString (← ppExpr e)
  let hidden ← hidden.get
  return if hidden.isEmpty then text else s!"{text} (implicit arguments: {"; ".intercalate hidden.toList})"

def answerText (sides : Sides) (answer : Answer) : MetaM String := withLCtx answer.context #[] do
  let env ← getEnv
  let mut text ← shownInFull answer.value
  for name in ownNames sides env answer do
    if let some value := (ownValue sides env name).bind valueOf then
      text := text ++ s!"\nwhere {userName name} := {← shownInFull value}"
  return text

end Qedflow
